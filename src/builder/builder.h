#pragma once

#include <memory>
#include <string_view>

#include "builder/tuning.h"
#include "device/device.h"
#include "plan/plan.h"
#include "tempra/tempra.hpp"

namespace tempra::builder {

/// Simplifies an imported graph and gives it a precision: "fp16", say, or none for its own types.
/// `boost` is the setting precision_boost.
std::shared_ptr<plan::Model> optimize(const ir::Graph& graph, std::string_view precision,
                                      bool boost = false);

/// Tunes the model for the device.
plan::Plan make_plan(const std::shared_ptr<const plan::Model>& model, device::Device& device,
                     const Tuning& options);

/// Writes a file into the folder of the `dump` setting, if that is set.
void dump(const std::string& name, const std::function<std::string()>& text);

}  // namespace tempra::builder
