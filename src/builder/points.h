// Puts the plans of several points together.
#pragma once

#include <memory>
#include <vector>

#include "builder/planner.h"

namespace tempra::builder {

/// One plan, with its memory counted, from plans of one point each. The first `required` are kept.
/// Each later one is less wanted than the one before, and is left out where it would
///
/// - take the weights beyond the required points' by more than `spare_bytes` and more than a tenth,
/// - take the weights and the arena past `memory_limit` or past the device's memory, or
/// - make the same choices as its neighbour.
plan::Plan combine_points(std::vector<LoadedPlan> points, size_t required, const Dim& work,
                          const std::shared_ptr<runtime::WeightStore>& weights,
                          const Tuning& options, uint64_t spare_bytes = uint64_t{512} << 20);

}  // namespace tempra::builder
