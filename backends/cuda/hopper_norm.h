// A norm that a Hopper product can fold in; see kernels/hopper_norm.cuh.
#pragma once

#include "cuda/epilogue.h"
#include "cuda/hopper_operands.h"

namespace tempra::cuda {

/// normalize(x) * scale + shift, as the left operand of a product with weights.
struct RowNorm {
  /// A weight's elements, from `offset` on.
  struct Vector {
    int input = 0;
    int64_t offset = 0;
    DType dtype = DType::float32;
  };

  Image x;
  int64_t depth = 0;
  bool centered = false;
  double epsilon = 0;
  std::optional<Vector> scale;
  std::optional<Vector> shift;
  /// For a region whose second output is the norm's own result.
  std::optional<Epilogue> stored;

  static std::optional<RowNorm> of(const sdk::Region& region, const Windows& product);
  /// Its macros, and kernels/hopper_norm.cuh.
  std::string source(const Windows& product) const;
};

}  // namespace tempra::cuda
