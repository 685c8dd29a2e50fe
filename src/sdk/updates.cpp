#include "sdk/updates.h"

namespace tempra::sdk {

std::optional<ir::ValueId> find_updated_input(const Region& region) {
  const ir::Graph& graph = region.graph;
  const ir::Node* node = graph.producer(graph.outputs[0], ir::Op::scatter);
  if (node == nullptr || graph.outputs.size() != 1) return std::nullopt;
  auto users = ir::find_users(graph);
  while (node != nullptr && users[node->inputs[0]].size() == 1) {
    ir::ValueId value = node->inputs[0];
    if (region.input_index(value) >= 0 && !region.is_constant(value)) return value;
    node = graph.producer(value, ir::Op::reshape);
  }
  return std::nullopt;
}

}  // namespace tempra::sdk
