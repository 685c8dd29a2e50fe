// Makes the graph's inputs and outputs for the model's, as ir/ports.h lays them out.
#pragma once

#include <set>
#include <string>

#include "ir/ports.h"
#include "onnx/compound.h"
#include "onnx/scope.h"

namespace tempra::onnx {

class PortWriter {
 public:
  /// For the scope of the model's main graph.
  explicit PortWriter(Scope& scope);

  /// `type` is as Inputs has it.
  void add_input(const ValueProto& input, const ir::Type& type);
  void add_output(const ValueProto& output, const Value& value);
  /// Names the random state in the finished graph. Empty if the model needs no ports.
  ir::Ports finish(ir::Graph& graph);

 private:
  /// The port's own name for its first part, and for the rest, names that nothing else has.
  std::string name_part(ir::Port& port);
  Value add_part(ir::Port& port, DType dtype, const Shape& shape);
  Dim add_size(const ir::Port& port, std::string_view what, int64_t typical,
               int64_t upper = Dim::kUnbounded);
  Value add_sequence(ir::Port& port, const Shape& item, bool ranked);

  Scope& scope_;
  FoldingBuilder& builder_;
  ir::Ports ports_;
  std::set<std::string> names_;
};

}  // namespace tempra::onnx
