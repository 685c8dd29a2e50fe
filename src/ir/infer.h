#pragma once

#include <vector>

#include "ir/graph.h"

namespace tempra::ir {

/// Checks a node against its operator's rules and gives its result types. Those of `if` and
/// `while` hold new symbols, so they are `declared`, and checked.
std::vector<Type> infer_types(const Graph& graph, const Node& node,
                              const std::vector<Type>& declared = {});

/// The shape that both broadcast to, where sizes are equal, missing or the constant 1.
std::optional<Shape> broadcast_shapes(const Shape& a, const Shape& b);

}  // namespace tempra::ir
