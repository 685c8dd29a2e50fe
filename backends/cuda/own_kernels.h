#pragma once

#include <string>

#include "sdk/backend.h"

namespace tempra::cuda {

/// Whether tensor cores may multiply this dtype in the region: float32 only as TF32.
bool suits_tensor_cores(const sdk::Region& region, DType dtype);

/// tensor_core.cuh, for such a dtype. It goes after the generator's prelude.
std::string tensor_core_source(DType dtype);
/// hopper.cuh, which goes after that.
std::string hopper_source();
/// Defines `name(sums, left, right, accumulate)`: a warpgroup's 64 x `columns` product, 32 bytes
/// deep. Both operands are described, with the depth along their rows; with `left_in_registers`,
/// the right one has its columns along its rows. PTX has no way to spell a list of registers of
/// varying length.
std::string wgmma_source(const std::string& name, int columns, bool left_in_registers = false);

}  // namespace tempra::cuda
