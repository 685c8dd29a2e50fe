// Makes an engine file's plan for a device.
#pragma once

#include "plans.h"

namespace tempra::api {

/// False in the runtime library.
extern const bool kHasBuilder;

/// Tunes a plan in place of the first, which has this problem: for all layers, or those affected.
Engine retune(plan::EngineFile file, device::Device& device, builder::Tuning tuning, bool in_part,
              const std::string& problem, const std::string& name);
/// Tunes a plan for the device, in place of any that the file has for it.
Engine add_plan(plan::EngineFile file, device::Device& device, const LoadOptions& options,
                bool portable, const std::string& name);
/// Gives the file's plans a model with new weights.
Engine refit_plans(plan::EngineFile file, std::shared_ptr<const plan::Model> model,
                   device::Device& device, const LoadOptions& options, const std::string& name);

}  // namespace tempra::api
