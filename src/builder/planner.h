#pragma once

#include <map>
#include <set>

#include "builder/draft.h"
#include "builder/tuner.h"
#include "runtime/engine.h"

namespace tempra::builder {

/// A plan, with its kernels as the tuner has loaded them.
struct LoadedPlan {
  plan::Plan plan;
  runtime::Engine::Kernels kernels;
};

/// Plans the whole graph at one point. It works in stages, so that the regions of all points can be
/// tuned together between them.
class Planner {
 public:
  /// `symbols` has the profile's bounds, and the point's sizes as its typical values.
  Planner(const plan::Model& model, int profile, const ir::Symbols& symbols, RegionTable& regions,
          Tuner& tuner);

  /// Forms the layers, and gives the regions to tune. One that the device does not claim goes to
  /// the CPU, or is an error.
  const std::set<int>& draft(bool may_use_host);
  /// Whether tuning has left one of those with no tactic, which calls for another draft.
  bool must_draft_again() const { return count_viable() < viable_; }
  void lay_out();
  /// The joined regions that `join` will want tuned.
  std::set<int> joins();
  /// Settles the layers. Fails if one has no tactic.
  void join();

  /// With the composites spelled out that the device does not claim.
  const ir::Graph& graph() const { return model_.graph; }
  /// How many layers have each region.
  const std::map<int, int>& uses() const { return uses_; }
  /// With the regions' present winners, which must be loaded.
  LoadedPlan finish() const;
  std::string layers_text() const;

 private:
  size_t count_viable() const;
  const Region& alone(const ir::Graph& graph, const ir::Node& node);
  bool decompose();
  int add_draft(const ir::Graph& graph);
  bool is_claimed_in_part(const ir::Graph& graph, const Site& site);
  bool give_to_host(const Draft& draft, const Site& site);
  bool split_refused(bool may_use_host);
  [[noreturn]] void refuse(const std::string& layer, const Region& region) const;

  plan::Model model_;  // Its graph is over the point's symbols.
  int profile_;
  RegionTable& regions_;
  Tuner& tuner_;
  std::map<int, std::set<ir::ValueId>> forced_;  // By draft.
  std::vector<Draft> drafts_;
  std::set<int> drafted_;
  std::set<std::string> just_given_;  // The regions that went to the host since the last draft.
  size_t viable_ = 0;
  plan::Plan draft_plan_;
  std::map<int, int> uses_;
};

}  // namespace tempra::builder
