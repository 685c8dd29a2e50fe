// Weights as Hopper's product kernels read them: [step][column][128 bytes], already swizzled, with
// the columns padded to a multiple of 32. One packing serves every tiling.
#pragma once

#include "cuda/hopper_norm.h"

namespace tempra::cuda {

/// A thread's sums are pairs 8 columns apart. Packed at this place, they are 8 neighbours.
inline int64_t packed_place(int64_t column) {
  return column / 32 * 32 + column % 8 / 2 * 8 + column % 32 / 8 * 2 + column % 2;
}

/// With `after_product`, the depth is in the order of packed columns, as a product leaves it in
/// registers.
ir::ValueId pack_weights(Recipe& recipe, const Windows& windows, bool after_product = false);

/// The weights with the norm's scale in them, and then the table of kernels/hopper_norm.cuh.
ir::ValueId pack_weights(Recipe& recipe, const Windows& windows, const RowNorm& norm);
/// Where that table starts.
int64_t packed_bytes(const Windows& windows);

}  // namespace tempra::cuda
