// A norm that two Hopper products can share between them; see kernels/hopper_norm.cuh.
#pragma once

#include "cuda/epilogue.h"
#include "cuda/hopper_operands.h"

namespace tempra::cuda {

/// normalize(x) * scale + shift, between two products with weights.
struct RowNorm {
  /// A weight's elements, from `offset` on.
  struct Vector {
    int input = 0;
    int64_t offset = 0;
    DType dtype = DType::float32;
  };

  ir::ValueId x = -1;  ///< The first product's result: an output of the region, if that is wanted.
  int64_t depth = 0;
  bool centered = false;
  double epsilon = 0;
  std::optional<Vector> scale;
  std::optional<Vector> shift;
  Epilogue before;                 ///< The first product's, as far as `x`.
  std::optional<Epilogue> stored;  ///< Where the norm's own result is an output too.

  static std::optional<RowNorm> of(const sdk::Region& region, const Windows& first,
                                   const Windows& second);
  /// Its macros, and kernels/hopper_norm.cuh.
  std::string source(const Windows& second) const;
};

}  // namespace tempra::cuda
