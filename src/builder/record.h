// A plan's record of its own tuning, from which it can be tuned again without starting over.
#pragma once

#include "builder/timing_cache.h"

namespace tempra::builder {

struct Record {
  struct Entry {
    std::string outline;  ///< A digest of the region without the values of its scalars.
    Timings timings;
  };
  /// What one layer of the plan runs.
  struct Choice {
    std::string layer;  ///< The pattern for its name, which is Unicode whatever the name is.
    std::string region;
    std::string tactic;  ///< Empty for a part of a joined layer.
    std::string source;
    std::vector<bool> last;
  };

  /// A plan with no record gives an empty one.
  static Record read(const plan::Plan& plan);
  std::string text() const;

  /// Whether a tactic from this source, tuned under `then`, may differ or be gone under `now`.
  bool is_stale(const std::string& source, const Libraries& then, const Libraries& now) const;

  uint64_t threads = 0;
  int effort = 0;                        ///< It decides the sizes that were tuned at.
  std::map<std::string, Entry> entries;  ///< By the region's digest.
  std::vector<Choice> choices;
};

/// Whether the plan runs as it is under these libraries: none that its layers use has changed.
bool holds_under(const plan::Plan& plan, const std::string& libraries);

/// A policy that pins each plan's choices on its architecture.
std::string pinning_policy(const std::vector<std::shared_ptr<const plan::Plan>>& plans);

}  // namespace tempra::builder
