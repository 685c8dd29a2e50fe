#include "ir/builder.h"

namespace tempra::ir {

std::vector<ValueId> inline_graph(Builder& builder, const Graph& body,
                                  const std::vector<ValueId>& arguments, const Rule& rule) {
  std::vector<ValueId> mapped(body.values.size(), -1);
  auto lookup = [&](std::vector<ValueId> values) {
    for (ValueId& value : values) value = mapped[value];
    return values;
  };
  for (size_t i = 0; i < body.inputs.size(); ++i) mapped[body.inputs[i]] = arguments.at(i);
  for (const Node& original : body.nodes) {
    std::optional<Node> changed;
    for (const auto& [name, value] : original.attributes) {
      if (!rule || !std::holds_alternative<GraphPtr>(value)) continue;
      if (!changed) changed = original;
      changed->set(name, std::make_shared<const Graph>(rewrite(*std::get<GraphPtr>(value), rule)));
    }
    const Node& node = changed ? *changed : original;
    std::vector<ValueId> inputs = lookup(node.inputs);
    builder.set_origins(node.origins);
    auto results = rule ? rule(builder, body, node, inputs) : std::nullopt;
    if (!results) results = builder.copy(body, node, inputs);
    for (size_t i = 0; i < node.outputs.size(); ++i) mapped[node.outputs[i]] = results->at(i);
  }
  return lookup(body.outputs);
}

Graph rewrite(const Graph& graph, const Rule& rule) {
  Builder builder(graph.symbols);
  std::vector<ValueId> inputs;
  for (size_t i = 0; i < graph.inputs.size(); ++i) {
    inputs.push_back(builder.input(graph.type(graph.inputs[i]), graph.input_names[i]));
  }
  std::vector<ValueId> outputs = inline_graph(builder, graph, inputs, rule);
  for (size_t i = 0; i < outputs.size(); ++i) builder.output(outputs[i], graph.output_names[i]);
  return std::move(builder).finish();
}

Graph with_symbols(const Graph& graph, const std::shared_ptr<Symbols>& symbols) {
  Builder builder(symbols);
  auto moved = [&](const Type& type) { return Type{type.dtype, symbols->adopt(type.shape)}; };
  std::vector<ValueId> mapped(graph.values.size(), -1);
  for (size_t i = 0; i < graph.inputs.size(); ++i) {
    mapped[graph.inputs[i]] =
        builder.input(moved(graph.type(graph.inputs[i])), graph.input_names[i]);
  }
  for (const Node& original : graph.nodes) {
    Node node = original;
    for (ValueId& input : node.inputs) input = mapped[input];
    for (auto& [name, value] : node.attributes) {
      if (auto* shape = std::get_if<Shape>(&value)) *shape = symbols->adopt(*shape);
      if (auto* body = std::get_if<GraphPtr>(&value)) {
        *body = std::make_shared<const Graph>(with_symbols(**body, symbols));
      }
    }
    std::vector<Type> declared;
    for (size_t i = 0; is_host(node.op) && i < node.outputs.size(); ++i) {
      declared.push_back(moved(graph.type(node.outputs[i])));
    }
    std::vector<ValueId> results = builder.add(std::move(node), declared);
    for (size_t i = 0; i < results.size(); ++i) mapped[original.outputs[i]] = results[i];
  }
  for (size_t i = 0; i < graph.outputs.size(); ++i) {
    builder.output(mapped[graph.outputs[i]], graph.output_names[i]);
  }
  return std::move(builder).finish();
}

}  // namespace tempra::ir
