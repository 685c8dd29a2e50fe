#pragma once

#include <map>
#include <string>

#include "cuda/driver.h"

namespace tempra::cuda {

/// The settings that a device's context holds: its limits, and how threads wait for it.
class ContextSettings {
 public:
  /// Sets those that have changed, puts back those that are unset again, and reads all back.
  std::map<std::string, uint64_t> apply(const Peer& device, int capability);

 private:
  struct Change {
    uint64_t original;
    uint64_t asked;
  };

  template <typename Set>
  void update(const std::string& name, std::optional<uint64_t> wanted, uint64_t now,
              const Set& set);

  std::map<std::string, Change> changes_;
};

}  // namespace tempra::cuda
