#pragma once

#include <optional>

#include "calls/custom.h"
#include "calls/function.h"
#include "device/device.h"
#include "plan/plan.h"

namespace tempra::runtime {

/// The function of a call step: one of the two.
struct Callee {
  /// Fails as `unsupported` if it is a custom operator that is not registered for its device.
  Callee(const plan::Step& step, const device::Device& device);

  calls::BuiltIn built_in;
  std::optional<calls::Custom> custom;
};

}  // namespace tempra::runtime
