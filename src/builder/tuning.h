#pragma once

#include <memory>
#include <vector>

#include "plan/plan.h"
#include "tempra/tempra.hpp"

namespace tempra::builder {

struct Constraints;

/// All that decides how a plan is tuned. `threads` is the number itself, never 0.
struct Tuning : LoadOptions {
  Tuning(LoadOptions options = {}) : LoadOptions(std::move(options)) {}  // NOLINT(*-explicit-*)

  /// Which tactics are allowed. If null, the options alone say.
  std::shared_ptr<const Constraints> constraints;
  /// Plans of the same model, whose times hold where the device and its libraries are the same.
  std::vector<std::shared_ptr<const plan::Plan>> earlier;
  /// The model has new weights: the earlier plans decide, and nothing is timed.
  bool refits = false;
};

}  // namespace tempra::builder
