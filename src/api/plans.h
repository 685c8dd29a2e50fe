// Finds, or makes, an engine file's plan for a device.
#pragma once

#include "builder/tuning.h"
#include "engine.h"

namespace tempra::api {

/// The best device that the file has a plan for, else the best of all.
device::Device& device_for(const plan::EngineFile& file);

/// The options, with the constraints of `earlier` where they name none of their own.
builder::Tuning make_tuning(const LoadOptions& options, std::shared_ptr<const plan::Plan> earlier);

/// Starts the plan that suits the device and the options. With none, it tunes one.
Engine start_or_retune(plan::EngineFile file, device::Device& device, const LoadOptions& options,
                       const std::string& name);
/// Tunes a plan for the device, in place of any that the file has for it.
Engine add_plan(plan::EngineFile file, device::Device& device, const LoadOptions& options,
                bool portable, const std::string& name);
/// Gives the file's plans a model with new weights.
Engine refit_plans(plan::EngineFile file, std::shared_ptr<const plan::Model> model,
                   device::Device& device, const LoadOptions& options, const std::string& name);

}  // namespace tempra::api
