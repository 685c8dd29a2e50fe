// The symbols in a model's input shapes: their ranges, and the values to tune at.
#pragma once

#include <set>
#include <vector>

#include "ir/graph.h"
#include "onnx/import.h"
#include "onnx/model.h"

namespace tempra::onnx {

struct Inputs {
  /// The graph's inputs that no initializer fills, and those that are to be fed all the same.
  std::vector<const ValueProto*> values;
  /// For a sequence, that of its items, with no sizes if their rank is open. It may be of strings.
  std::vector<ir::Type> types;
  std::set<int> ranged;  ///< The symbols whose ranges the caller gave.
  std::vector<std::map<int, ir::Symbol>>
      profiles;  ///< Those in each profile, if there are several.
};

Inputs declare_inputs(const GraphProto& graph, const ImportOptions& options, ir::Symbols& symbols);

/// Moves the guessed typical values until the graph's `require` nodes hold, as far as a short
/// search can, and gives the graph its profiles. Typical values that the caller gave and that break
/// one are an error.
void settle_sizes(const ir::Graph& graph, const Inputs& inputs);

}  // namespace tempra::onnx
