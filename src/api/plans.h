// Finds an engine file's plan for a device.
#pragma once

#include "builder/tuning.h"
#include "engine.h"

namespace tempra::api {

enum class Fit { none, hardware, runs };

/// Moves the plan that best suits the device to the front, and says how it fits.
Fit put_best_first(plan::EngineFile& file, const device::Device& device);
/// What the plans were tuned for, for a message.
std::string targets(const plan::EngineFile& file);
/// Starts the first plan.
Engine start(plan::EngineFile file, device::Device& device, const LoadOptions& options,
             const std::string& name);

/// The best device that the file has a plan for, else the best of all.
device::Device& device_for(const plan::EngineFile& file);

/// The options, with the constraints of `earlier` where they name none of their own.
builder::Tuning make_tuning(const LoadOptions& options, std::shared_ptr<const plan::Plan> earlier);

/// Starts the plan that suits the device and the options. With none, it tunes one.
Engine start_or_retune(plan::EngineFile file, device::Device& device, const LoadOptions& options,
                       const std::string& name);

}  // namespace tempra::api
