#include "onnx/scope.h"

#include <stdexcept>

#include "onnx/operators.h"

namespace tempra::onnx {

Scope::Scope(const ModelProto& model, TensorReader& tensors, FoldingBuilder& builder)
    : model_(model),
      tensors_(tensors),
      builder_(builder),
      graph_(model.graph),
      opset_(model.opset) {}

Scope::Scope(Scope& outer, const GraphProto& graph, FoldingBuilder& builder)
    : model_(outer.model_),
      tensors_(outer.tensors_),
      builder_(builder),
      graph_(graph),
      outer_(&outer),
      opset_(outer.opset_),
      depth_(outer.depth_ + 1),
      prefix_(outer.prefix_),
      left_out_(outer.left_out_),
      arguments_(outer.arguments_) {
  constexpr int kDeepest = 100;
  expect(depth_ <= kDeepest, "functions that do not call themselves");
}

std::vector<ir::ValueId> Scope::capture(const std::set<std::string_view>& names) {
  std::vector<ir::ValueId> captured;
  for (std::string_view name : names) {
    if (is_left_out(name)) continue;
    Value outer = outer_->find(name);
    const ir::Graph& graph = outer.builder->graph();
    ir::ValueId inner = -1;
    if (const ir::Node* constant = graph.producer(outer.id, ir::Op::constant)) {
      inner = builder_.copy(graph, *constant, {})[0];
    } else if (auto sizes = outer.builder->known(outer.id)) {
      inner = builder_.cast(builder_.dims(*sizes, evaluate(outer.shape())), outer.dtype());
    } else {
      inner = builder_.input(graph.type(outer.id));
      captured.push_back(outer.id);
    }
    // The graph's own initializer of that name comes first, and so do inputs that are defined
    // later.
    if (!graph_.initializers.contains(name)) values_.insert({name, {&builder_, inner}});
  }
  return captured;
}

Value Scope::find(std::string_view name) {
  if (auto found = values_.find(name); found != values_.end()) return found->second;
  if (auto found = graph_.initializers.find(name); found != graph_.initializers.end()) {
    ir::Node constant{ir::Op::constant};
    constant.set("value", tensors_.read(found->second));
    constant.origins = {std::string(name)};
    return values_[name] = {&builder_, builder_.add(constant, {})[0]};
  }
  if (outer_ != nullptr && &outer_->builder_ == &builder_) return outer_->find(name);
  fail(ErrorCode::invalid_model, "{} is not an input, an initializer or an earlier node's output",
       quote(name));
}

const AttributeProto* Scope::resolve(const AttributeProto& attribute) const {
  if (attribute.reference.empty()) return &attribute;
  auto found = arguments_.find(attribute.reference);
  return found == arguments_.end() ? nullptr : found->second;
}

std::vector<Value> Scope::run() {
  std::vector<std::string> outer_origins = builder_.origins();
  for (const NodeProto& node : graph_.nodes) {
    std::string name = prefix_ + node.name;
    auto blame = [&](ErrorCode code, std::string_view cause) {
      return Error(code, fmt::format("{} node {}: {}", node.type, quote(name), cause), name);
    };
    builder_.set_origins({name});
    try {
      std::vector<Value> results = lower(node);
      for (size_t i = 0; i < node.outputs.size(); ++i) {
        if (node.outputs[i].empty()) continue;
        if (i >= results.size()) unsupported(fmt::format("output {}", i));
        define(node.outputs[i], results[i]);
      }
    } catch (const Error& error) {
      if (!error.node().empty()) throw;
      // A size that overflows, say, is the model's fault and not the caller's.
      bool is_malformed = error.code() == ErrorCode::invalid_argument;
      throw blame(is_malformed ? ErrorCode::invalid_model : error.code(), error.what());
    } catch (const std::logic_error&) {
      throw blame(ErrorCode::invalid_model,
                  "a list in its inputs or attributes has a wrong length");
    }
  }
  builder_.set_origins(outer_origins);
  std::vector<Value> outputs;
  for (const ValueProto& output : graph_.outputs) outputs.push_back(find(output.name));
  return outputs;
}

std::vector<Value> Scope::lower(const NodeProto& node) {
  if (const FunctionProto* function = model_.function(node)) return call(node, *function);
  const Lowering* lowering = find_lowering(node);
  if (lowering == nullptr) unsupported("the operator");
  expect(opset_ > 0 || !node.domain.empty(), "an opset version for ONNX's operators in the model");
  Call call(*this, node);
  Results results = lowering->lower(call);
  call.refuse_unread_attributes();
  return results;
}

std::vector<Value> Scope::call(const NodeProto& node, const FunctionProto& function) {
  Scope body(*this, function.body, builder_);
  body.outer_ = nullptr;
  if (function.opset > 0) body.opset_ = function.opset;
  body.prefix_ += node.name + "/";
  body.left_out_.clear();
  body.arguments_.clear();
  for (const AttributeProto& attribute : function.defaults) {
    body.arguments_[attribute.name] = &attribute;
  }
  for (const AttributeProto& attribute : node.attributes) {
    if (const AttributeProto* given = resolve(attribute)) body.arguments_[attribute.name] = given;
  }
  for (size_t i = 0; i < function.body.inputs.size(); ++i) {
    std::string_view name = function.body.inputs[i].name;
    if (i < node.inputs.size() && !is_left_out(node.inputs[i])) {
      body.define(name, find(node.inputs[i]));
    } else {
      body.left_out_.insert(name);
    }
  }
  return body.run();
}

void collect_outer_names(const GraphProto& graph, std::set<std::string_view>& names) {
  std::set<std::string_view> own;
  auto read = [&](std::string_view name) {
    if (!name.empty() && !own.contains(name) && !graph.initializers.contains(name)) {
      names.insert(name);
    }
  };
  for (const ValueProto& input : graph.inputs) own.insert(input.name);
  for (const NodeProto& node : graph.nodes) {
    std::set<std::string_view> used(node.inputs.begin(), node.inputs.end());
    for (const AttributeProto& attribute : node.attributes) {
      if (attribute.graph) collect_outer_names(*attribute.graph, used);
    }
    for (std::string_view name : used) read(name);
    own.insert(node.outputs.begin(), node.outputs.end());
  }
  for (const ValueProto& output : graph.outputs) read(output.name);
}

}  // namespace tempra::onnx
