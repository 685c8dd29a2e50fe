#pragma once

#include <string>

#include "tempra/tensor.hpp"

namespace tempra::cuda {

/// tensor_core.cuh, for float16 or bfloat16 elements. It goes after the generator's prelude.
std::string tensor_core_source(DType dtype);
/// hopper.cuh, which goes after that.
std::string hopper_source();
/// Defines `name(sums, left, right, accumulate)`: a warpgroup's 64 x `columns` x 16 product. Both
/// operands are described, with the depth along their rows; with `left_in_registers`, the right one
/// has its columns along its rows. PTX has no way to spell a list of registers of varying length.
std::string wgmma_source(const std::string& name, int columns, bool left_in_registers = false);

}  // namespace tempra::cuda
