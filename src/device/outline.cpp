#include "device/outline.h"

#include <deque>
#include <map>

#include "base/log.h"
#include "ir/binary.h"

namespace tempra::device {
namespace {

struct Attribute {
  ir::Ints ints;
  const char* text = nullptr;
  tempra_attribute view{sizeof view};
};

struct Node : tempra_node {
  Node(const ir::Node& node, const ir::Ints& symbols)
      : tempra_node{sizeof(tempra_node)}, name(node.name()) {
    op = name.c_str();
    inputs = node.inputs.data();
    input_count = node.inputs.size();
    output = node.output();
    attribute = [](const tempra_node* self, const char* wanted) -> const tempra_attribute* {
      const auto& all = static_cast<const Node*>(self)->attributes;
      auto found = all.find(wanted != nullptr ? wanted : "");
      return found == all.end() ? nullptr : &found->second.view;
    };
    for (const auto& [key, value] : node.attributes) {
      Attribute& it = attributes[key];
      if (const auto* integer = std::get_if<int64_t>(&value)) it.ints = {*integer};
      if (const auto* sizes = std::get_if<Shape>(&value)) it.ints = evaluate(*sizes, symbols);
      if (const auto* text = std::get_if<std::string>(&value)) it.text = text->c_str();
      const auto* real = std::get_if<double>(&value);
      it.view = {sizeof it.view,  it.ints.data(), it.ints.size(),    real,
                 real != nullptr, &it.text,       it.text != nullptr};
    }
  }

  std::string name;
  std::map<std::string_view, Attribute> attributes;
};

struct Outline : tempra_outline {
  const ir::Graph& graph;
};

void show(const ir::Graph& graph, const ir::Ints& symbols,
          void (*emit)(void*, const tempra_outline*), void* user) {
  std::deque<std::pair<ir::Ints, tempra_operand>> values;
  std::vector<const tempra_operand*> listed_values;
  for (ir::ValueId id = 0; id < std::ssize(graph.values); ++id) {
    auto& [shape, operand] =
        values.emplace_back(evaluate(graph.shape(id), symbols), tempra_operand{});
    const Tensor* constant = graph.constant(id);
    operand = {sizeof operand, static_cast<int32_t>(graph.dtype(id)), shape.size(), shape.data(),
               constant != nullptr ? constant->data() : nullptr};
    listed_values.push_back(&operand);
  }
  std::deque<Node> nodes;
  std::vector<const tempra_node*> listed_nodes;
  for (const ir::Node& node : graph.nodes)
    listed_nodes.push_back(&nodes.emplace_back(node, symbols));
  auto same_size = [](const tempra_outline* self, int32_t a, size_t a_axis, int32_t b,
                      size_t b_axis) {
    const ir::Graph& whole = static_cast<const Outline*>(self)->graph;
    auto has = [&](int32_t value, size_t axis) {
      return static_cast<size_t>(value) < whole.values.size() && axis < whole.shape(value).size();
    };
    return static_cast<int>(has(a, a_axis) && has(b, b_axis) &&
                            whole.shape(a)[a_axis] == whole.shape(b)[b_axis]);
  };
  Outline outline{
      {sizeof(tempra_outline), listed_values.data(), values.size(), graph.inputs.size(),
       listed_nodes.data(), nodes.size(), graph.outputs.data(), graph.outputs.size(), same_size},
      graph};
  emit(user, &outline);
}

}  // namespace

int read_region(const tempra_region* region, const int64_t* symbols,
                void (*emit)(void* user, const tempra_outline* outline), void* user) {
  try {
    ir::Graph graph =
        ir::from_binary({static_cast<const char*>(region->graph.data), region->graph.size});
    ir::Ints sizes = graph.symbols->typical();
    if (symbols != nullptr) sizes.assign(symbols, symbols + sizes.size());
    show(graph, sizes, emit, user);
    return TEMPRA_OK;
  } catch (const std::exception& error) {
    log_line(Severity::error, "a back end gave a region that cannot be read: {}", error.what());
    return TEMPRA_INVALID_ARGUMENT;
  }
}

}  // namespace tempra::device
