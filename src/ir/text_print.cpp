#include "base/dtype.h"
#include "base/error.h"
#include "ir/text.h"

namespace tempra::ir {
namespace {

std::string string_text(std::string_view text) {
  std::string result = "\"";
  for (char c : text) {
    auto byte = static_cast<unsigned char>(c);
    bool plain = byte >= 0x20 && c != '"' && c != '\\';
    result += plain ? std::string(1, c) : fmt::format("\\{:02x}", byte);
  }
  return result + "\"";
}

std::string tensor_text(const Tensor& tensor) {
  constexpr int64_t kMostShown = 16;
  std::vector<std::string> items;
  if (tensor.size() > kMostShown) items.emplace_back("...");
  for (int64_t i = 0; tensor.size() <= kMostShown && i < tensor.size(); ++i) {
    if (tensor.dtype() == DType::float64) {
      items.push_back(fmt::format("{}", get_double(tensor, i)));
    } else if (is_float(tensor.dtype())) {
      items.push_back(fmt::format("{}", static_cast<float>(get_double(tensor, i))));
    } else {
      items.push_back(fmt::format("{}", get_integer(tensor, i)));
    }
  }
  return fmt::format("{}{}{{{}}}", dtype_name(tensor.dtype()), shape_text(tensor.shape()),
                     join(items, ","));
}

std::string graph_text(const Graph& graph, const std::string& indent);

struct AttributeText {
  const std::string& indent;
  std::string operator()(int64_t value) const { return fmt::format("{}", value); }
  std::string operator()(const std::string& value) const { return string_text(value); }
  std::string operator()(const Shape& value) const { return shape_text(value); }
  std::string operator()(const Tensor& value) const { return tensor_text(value); }
  std::string operator()(const GraphPtr& value) const { return graph_text(*value, indent); }
  std::string operator()(double value) const {
    std::string text = fmt::format("{}", value);
    return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
  }
};

std::string graph_text(const Graph& graph, const std::string& indent) {
  auto value_text = [](ValueId value) { return fmt::format("%{}", value); };
  auto named = [&](ValueId value, const std::string& name) {
    return value_text(value) + (name.empty() ? "" : " " + string_text(name));
  };
  std::vector<std::string> items;
  for (size_t i = 0; i < graph.inputs.size(); ++i) {
    items.push_back(named(graph.inputs[i], graph.input_names[i]) + ": " +
                    graph.type(graph.inputs[i]).text());
  }
  std::string text = fmt::format("graph({}) {{\n", join(items, ", "));
  std::string inner = indent + "  ";
  for (const Node& node : graph.nodes) {
    text += inner;
    if (!node.outputs.empty()) text += join(node.outputs, ", ", value_text) + " = ";
    text += fmt::format("{}({})", node.name(), join(node.inputs, ", ", value_text));
    for (const auto& [name, value] : node.attributes) {
      text += fmt::format(" {}={}", name, std::visit(AttributeText{inner}, value));
    }
    if (!node.outputs.empty()) {
      text +=
          " : " + join(node.outputs, ", ", [&](ValueId value) { return graph.type(value).text(); });
    }
    text += "\n";
  }
  items.clear();
  for (size_t i = 0; i < graph.outputs.size(); ++i) {
    items.push_back(named(graph.outputs[i], graph.output_names[i]));
  }
  return fmt::format("{}{}return {}\n{}}}", text, inner, join(items, ", "), indent);
}

}  // namespace

std::string to_text(const Graph& graph) {
  std::string text;
  for (size_t id = 0; id < graph.symbols->table.size(); ++id) {
    const Symbol& symbol = graph.symbols->table[id];
    text += fmt::format("symbol s{} {} {} {} {}\n", id, string_text(symbol.name), symbol.lower,
                        symbol.typical, symbol.upper);
  }
  return text + graph_text(graph, "") + "\n";
}

}  // namespace tempra::ir
