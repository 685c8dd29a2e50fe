#include "ir/encoding.h"

#include <algorithm>

#include "base/dtype.h"
#include "base/storage_types.h"

namespace tempra::ir {
namespace {

ValueId add_marked(Builder& builder, const char* mark, Opcode fn, std::vector<ValueId> inputs,
                   std::optional<DType> to = {}) {
  Node node{Op::map, fn, std::move(inputs)};
  if (to) node.set("dtype", std::string(dtype_name(*to)));
  node.set(mark, int64_t{1});
  return builder.add(std::move(node), {})[0];
}

}  // namespace

ValueId decode(Builder& builder, ValueId codes) {
  return add_marked(builder, "decodes", Opcode::cast, {codes}, DType::float32);
}

bool is_decoding(const Node& node) { return node.is(Opcode::cast) && node.has("decodes"); }

ValueId encode(Builder& builder, ValueId steps, DType dtype) {
  if (is_integer(dtype)) {
    steps = add_marked(builder, "encodes", Opcode::round, {steps});  // The cast saturates.
  } else {
    for (auto [fn, end] : {std::pair(Opcode::max, lowest_value(dtype)),
                           std::pair(Opcode::min, highest_value(dtype))}) {
      steps = add_marked(builder, "encodes", fn, {steps, builder.scalar(DType::float32, end)});
    }
  }
  return add_marked(builder, "encodes", Opcode::cast, {steps}, dtype);
}

ValueId cast_loosely(Builder& builder, ValueId x, DType dtype) {
  return is_half(dtype) ? add_marked(builder, "loose", Opcode::cast, {x}, dtype)
                        : builder.cast(x, dtype);
}

bool is_exact(const Node& node) { return node.has("exact"); }

std::optional<std::array<ValueId, 2>> find_codes(const Graph& graph, const Node& node) {
  if (node.op != Op::matmul && node.op != Op::conv) return std::nullopt;
  std::array<ValueId, 2> codes{};
  for (int side : {0, 1}) {
    const Node* cast = graph.producer(node.inputs[side]);
    if (cast == nullptr || !is_decoding(*cast)) return std::nullopt;
    codes[side] = cast->inputs[0];
  }
  DType left = graph.dtype(codes[0]);
  DType right = graph.dtype(codes[1]);
  bool whole = (left == DType::int8 || left == DType::uint8) && right == DType::int8;
  bool real = left == DType::float8_e4m3fn && right == left;
  return (whole || real) && graph.dtype(node.output()) == DType::float32 ? std::optional(codes)
                                                                         : std::nullopt;
}

bool has_byte_product(const Graph& graph) {
  return std::ranges::any_of(graph.nodes,
                             [&](const Node& node) { return find_codes(graph, node).has_value(); });
}

bool encodes_beside(const Graph& graph) {
  if (graph.outputs.size() != 2) return false;
  const Node* node = graph.producer(graph.outputs[0]);
  while (node != nullptr && is_view(node->op)) node = graph.producer(node->inputs[0]);
  return node != nullptr && node->has("encodes");
}

}  // namespace tempra::ir
