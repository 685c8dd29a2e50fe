// Rewrites of the whole graph, which hold for every device.
#pragma once

#include <functional>
#include <string_view>

#include "ir/graph.h"

namespace tempra::passes {

/// Sees the graph after each pass.
using Trace = std::function<void(std::string_view pass, const ir::Graph& graph)>;

/// Folds constants, merges views and products, and recognizes composites.
ir::Graph simplify(const ir::Graph& graph, const Trace& trace = {});

/// Computes in `dtype`, a float type. Inputs and outputs keep their types, and what a 16-bit type
/// cannot hold stays in float32. With `boost`, so does all but the operands of products.
ir::Graph set_precision(const ir::Graph& graph, DType dtype, bool boost = false);

/// Computes products of small integers as float32 products, exactly. It must be the last pass:
/// another could narrow those products, or fold a scale into their weights.
ir::Graph use_float_products(ir::Graph graph, const Trace& trace = {});

}  // namespace tempra::passes
