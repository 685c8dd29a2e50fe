#pragma once

#include <memory>

#include "plan/plan.h"
#include "tempra/tempra.hpp"

namespace tempra::builder {

struct Constraints;

/// All that decides how a plan is tuned. `threads` is the number itself, never 0.
struct Tuning : LoadOptions {
  Tuning(LoadOptions options = {}) : LoadOptions(std::move(options)) {}  // NOLINT(*-explicit-*)

  /// Which tactics are allowed. If null, the options alone say.
  std::shared_ptr<const Constraints> constraints;
  /// A plan of the same model, whose times hold where the device and its libraries are the same.
  std::shared_ptr<const plan::Plan> earlier;
  /// Plans of the model at other precisions, whose times hold for the regions that they share.
  std::vector<std::shared_ptr<const plan::Plan>> related;
  /// The earlier plan's choices stand, but for those that a changed library bears on.
  bool keeps_choices = false;
  /// The model has new weights, so the earlier plan's times hold whatever its scalars were.
  bool refits = false;
  /// The code is to run on the device's whole family, if it has one.
  bool portable = false;
};

}  // namespace tempra::builder
