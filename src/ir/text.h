// The IR as text, for dumps and tests:
//
//   symbol s0 "batch" 1 8 32
//   graph(%0 "x": float32[s0,3]) {
//     %1 = constant() value=float32[3]{1,2,3} : float32[3]
//     %2 = add(%0, %1) : float32[s0,3]
//     %3 = reduce(%2) axes=[1] reduction="sum" : float32[s0,1]
//     return %3 "y"
//   }
//
// A symbol has its lower, typical and upper value. When read, values may have any names, the names
// in quotes may be left out, and so may result types except those of `if` and `while`. A real
// attribute has a point or an exponent. A tensor written as {...} is filled with seeded values:
// floats in [-1, 1), and 0 or 1 otherwise. Tensors of over 16 elements are printed that way.
#pragma once

#include <string>
#include <string_view>

#include "ir/graph.h"

namespace tempra::ir {

std::string to_text(const Graph& graph);
Graph parse_text(std::string_view text);

}  // namespace tempra::ir
