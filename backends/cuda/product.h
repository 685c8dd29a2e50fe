// A matmul or a convolution with what follows it, in the terms that matrix kernels take.
#pragma once

#include <optional>

#include "cuda/recipe.h"

namespace tempra::cuda {

/// The axes of an anchor's result in the order that product kernels write them: a convolution's
/// channels last, and anything else as it is.
ir::Ints result_order(const ir::Graph& graph, const ir::Node& anchor);
ir::Ints channels_last(int rank);

/// An epilogue that libraries have built in: activation(result + bias + residual).
struct SimpleEpilogue {
  sdk::View output;  ///< Over the result's axes, as are the two below.
  std::optional<sdk::View> bias;
  std::optional<sdk::View> residual;
  std::optional<ir::Opcode> activation;  ///< relu or gelu_tanh.

  bool is_empty() const { return !bias && !residual && !activation; }
};

/// Nothing where the region does more. The bias is dense along the last axis of result_order and
/// the residual has the output's strides; all three start on 16 bytes.
std::optional<SimpleEpilogue> match_epilogue(const sdk::Region& region, const ir::Node& anchor);

/// One operand of a batch of matrix products.
struct Matrix {
  sdk::View view;  ///< Its strides are (batch, row, column).

  const Dim& batch_stride() const { return view.strides[0]; }
  const Dim& row_stride() const { return view.strides[1]; }
  const Dim& column_stride() const { return view.strides[2]; }
};

/// result[batch, m, n] = left[batch, m, k] right[batch, k, n]
struct Product {
  const ir::Node* anchor = nullptr;
  DType dtype = DType::float32;
  Dim batch;
  Dim m;
  Dim n;
  Dim k;
  // Which axes of the result, and so of the left operand, make up `batch` and `m`.
  ir::Ints batch_axes;
  ir::Ints row_axes;
  int64_t column_axis = 0;

  /// A matmul, or a convolution of one tap that skips nothing. Nothing for another anchor.
  static std::optional<Product> of(const ir::Graph& graph, const ir::Node& anchor);

  /// A view over the result's axes as a matrix, where each group of axes has one stride.
  std::optional<Matrix> result(const ir::Graph& graph, const sdk::View& view) const;
  std::optional<Matrix> operand(const ir::Graph& graph, int side, const sdk::View& view) const;
  /// Strides for an operand's own axes under which it is a matrix with k innermost.
  Shape depth_major_strides(const ir::Graph& graph, int side) const;
};

/// Whether `target` can be computed from `source` and the region's inputs with no anchor.
bool is_elementwise_from(const ir::Graph& graph, ir::ValueId source, ir::ValueId target);

/// Whether the region is a layer as the builder forms them around this anchor, not several joined.
bool is_one_layer(const ir::Graph& graph, const ir::Node& anchor);

/// Whether the region is a convolution in the plain layout, where the builder also offers
/// channels-last. Tactics that would only transpose it themselves are then not worth timing.
bool is_plain_convolution(const sdk::Region& region, const ir::Node& anchor);

/// Whether `elements` of this dtype are always a multiple of 16 bytes.
bool is_vector_multiple(const Dim& elements, DType dtype);

}  // namespace tempra::cuda
