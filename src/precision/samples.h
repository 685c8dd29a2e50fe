// Brings people's sample inputs to the shapes that a model takes.
#pragma once

#include <utility>
#include <vector>

#include "tempra/engine.hpp"

namespace tempra::precision {

using Samples = std::vector<TensorMap>;

/// One TensorMap on the host for each run. Arrays with an axis too many are taken apart. Where the
/// inputs share a first axis, samples that do not fit it are cut and joined along it.
Samples fit_samples(const std::vector<TensorInfo>& inputs, const Samples& given);

/// The same, as three quarters and the last of every four. Neither part is empty.
std::pair<Samples, Samples> split_samples(const std::vector<TensorInfo>& inputs,
                                          const Samples& given);

}  // namespace tempra::precision
