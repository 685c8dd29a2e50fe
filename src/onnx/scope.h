#pragma once

#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "onnx/model.h"
#include "onnx/value.h"

namespace tempra::onnx {

/// Lowers the nodes of one ONNX graph or function, and holds the values that their names stand for.
class Scope {
 public:
  /// For the model's main graph.
  Scope(const ModelProto& model, TensorReader& tensors, FoldingBuilder& builder);
  /// For a subgraph. If it has a builder of its own, what it reads from outside must be captured.
  Scope(Scope& outer, const GraphProto& graph, FoldingBuilder& builder);

  FoldingBuilder& builder() const { return builder_; }
  TensorReader& tensors() const { return tensors_; }
  int64_t opset() const { return opset_; }

  void define(std::string_view name, Value value) { values_[name] = value; }
  /// Makes these outer values readable here: constants and sizes as copies, and others as further
  /// inputs of the subgraph. Gives the outer values that those inputs stand for.
  std::vector<ir::ValueId> capture(const std::set<std::string_view>& names);
  Value find(std::string_view name);
  bool is_left_out(std::string_view name) const { return name.empty() || left_out_.contains(name); }
  /// The attribute, or the one that it refers to, which is null if the caller left it out.
  const AttributeProto* resolve(const AttributeProto& attribute) const;

  /// Lowers the nodes, and gives the graph's outputs.
  std::vector<Value> run();

 private:
  std::vector<Value> lower(const NodeProto& node);
  std::vector<Value> call(const NodeProto& node, const FunctionProto& function);

  const ModelProto& model_;
  TensorReader& tensors_;
  FoldingBuilder& builder_;
  const GraphProto& graph_;
  Scope* outer_ = nullptr;
  int64_t opset_;
  int depth_ = 0;
  std::unordered_map<std::string_view, Value> values_;
  // Within a function.
  std::string prefix_;
  std::set<std::string_view> left_out_;
  std::unordered_map<std::string_view, const AttributeProto*> arguments_;
};

/// Adds the names that `graph` and its subgraphs read from outside it.
void collect_outer_names(const GraphProto& graph, std::set<std::string_view>& names);

}  // namespace tempra::onnx
