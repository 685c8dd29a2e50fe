// The symbols in a model's input shapes: their ranges, and the values to tune at.
#pragma once

#include <set>
#include <vector>

#include "ir/graph.h"
#include "onnx/import.h"
#include "onnx/model.h"

namespace tempra::onnx {

struct Inputs {
  /// The graph's inputs that no initializer fills.
  std::vector<const ValueProto*> values;
  std::vector<ir::Type> types;
  std::set<int> ranged;  ///< The symbols whose ranges the caller gave.
};

Inputs declare_inputs(const GraphProto& graph, const ImportOptions& options, ir::Symbols& symbols);

/// Moves the guessed typical values until the graph's `require` nodes hold, as far as a short
/// search can. Typical values that the caller gave and that break one are an error.
void settle_typical_values(const ir::Graph& graph, const std::set<int>& ranged);

}  // namespace tempra::onnx
