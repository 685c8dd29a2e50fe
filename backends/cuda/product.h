// A matmul or a convolution with what follows it, in the terms that matrix kernels take.
#pragma once

#include <optional>

#include "cuda/recipe.h"

namespace tempra::cuda {

using sdk::channels_last;
using sdk::Matrix;
using sdk::Product;
using sdk::result_order;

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
