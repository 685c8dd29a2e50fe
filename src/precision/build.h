// From an imported graph to a model and its plan, at the precision that was asked for.
#pragma once

#include <functional>

#include "builder/refit.h"
#include "builder/tuning.h"
#include "device/device.h"
#include "plan/file.h"

namespace tempra::precision {

/// Fails unless the options that bear on precision are valid and go together.
void check_options(const BuildOptions& options);

/// Turns a sample into the graph's inputs.
using Pack = std::function<TensorMap(const TensorMap&)>;

/// `imported` has the model's ports. The result's origin says what was chosen.
plan::EngineFile build(const plan::Model& imported, const BuildOptions& options, const Pack& pack,
                       device::Device& device, const builder::Tuning& tuning);

/// A model at the precisions of an earlier one, which took no calibration.
std::shared_ptr<plan::Model> remake(const plan::Model& imported, builder::Origin origin);

}  // namespace tempra::precision
