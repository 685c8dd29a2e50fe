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

}  // namespace tempra::ir
