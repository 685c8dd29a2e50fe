#include "cuda/product.h"

#include <algorithm>
#include <numeric>

#include "ir/builder.h"

namespace tempra::cuda {
namespace {

using ir::Op;
using ir::Opcode;
using sdk::Instruction;

/// The one stride that walks these axes in turn; 0 where they hold one element.
std::optional<Dim> joint_stride(const Shape& shape, const Shape& strides, const ir::Ints& axes) {
  Dim stride = 0;
  Dim covered = 1;
  for (size_t i = axes.size(); i-- > 0;) {
    if (shape[axes[i]] == 1) continue;
    if (covered == 1) stride = strides[axes[i]];
    if (strides[axes[i]] != stride * covered) return std::nullopt;
    covered = covered * shape[axes[i]];
  }
  return stride;
}

Dim size_of(const Shape& shape, const ir::Ints& axes) {
  Dim size = 1;
  for (int64_t axis : axes) size = size * shape[axis];
  return size;
}

std::optional<Matrix> as_matrix(sdk::View view, const Shape& shape,
                                const std::array<ir::Ints, 3>& groups) {
  Shape strides;
  for (const ir::Ints& axes : groups) {
    auto stride = joint_stride(shape, view.strides, axes);
    if (!stride) return std::nullopt;
    strides.push_back(*stride);
  }
  view.strides = strides;
  return Matrix{view};
}

bool is_pointwise(const ir::Graph& graph, const ir::Node& conv) {
  ir::Sliding sliding = ir::Sliding::of(conv);
  bool pointwise = conv.integer("groups") == 1;
  for (size_t i = 0; i < sliding.strides.size(); ++i) {
    pointwise = pointwise && graph.shape(conv.inputs[1])[i + 2] == 1 && sliding.strides[i] == 1 &&
                sliding.before[i] == 0 && sliding.after[i] == 0;
  }
  return pointwise;
}

}  // namespace

ir::Ints channels_last(int rank) {
  ir::Ints order(rank);
  std::iota(order.begin(), order.end(), 0);
  std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return order;
}

ir::Ints result_order(const ir::Graph& graph, const ir::Node& anchor) {
  int rank = graph.type(anchor.output()).rank();
  if (anchor.op == Op::conv) return channels_last(rank);
  ir::Ints order(rank);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

bool is_vector_multiple(const Dim& elements, DType dtype) {
  return elements.divisible_by(static_cast<int64_t>(16 / dtype_size(dtype)));
}

std::optional<SimpleEpilogue> match_epilogue(const sdk::Region& region, const ir::Node& anchor) {
  const ir::Graph& graph = region.graph;
  const ir::Type& type = graph.type(anchor.output());
  auto program = sdk::lower_epilogue({graph}, anchor, {graph.outputs[0]});
  if (!program || graph.dtype(graph.outputs[0]) != type.dtype) return std::nullopt;
  auto view_of = [&](ir::ValueId buffer, const sdk::Address& address) {
    auto view = sdk::address_view(*program, address, type.rank());
    if (view) view->buffer = buffer;
    return view && is_vector_multiple(view->offset, type.dtype) ? view : std::nullopt;
  };
  auto output = view_of(graph.outputs[0], program->stores[0].address);
  if (!output) return std::nullopt;
  SimpleEpilogue epilogue{*output};
  Shape bias_strides(type.rank(), 0);
  bias_strides[result_order(graph, anchor).back()] = 1;

  const Instruction* at = &program->instructions[program->stores[0].value];
  if (at->kind == Instruction::apply && (at->fn == Opcode::relu || at->fn == Opcode::gelu_tanh)) {
    epilogue.activation = at->fn;
    at = &program->instructions[at->operands[0]];
  }
  while (at->kind != Instruction::anchor) {
    if (at->kind != Instruction::apply || at->fn != Opcode::add) return std::nullopt;
    const Instruction* term = &program->instructions[at->operands[1]];
    at = &program->instructions[at->operands[0]];
    if (term->kind != Instruction::load) std::swap(term, at);
    if (term->kind != Instruction::load || term->guard != sdk::kNoRegister) return std::nullopt;
    auto view = view_of(term->buffer, term->address);
    if (view && !epilogue.bias && has_strides(*view, type.shape, bias_strides)) {
      epilogue.bias = view;
    } else if (view && !epilogue.residual && has_strides(*view, type.shape, output->strides)) {
      epilogue.residual = view;
    } else {
      return std::nullopt;
    }
  }
  return epilogue;
}

std::optional<Product> Product::of(const ir::Graph& graph, const ir::Node& anchor) {
  bool conv = anchor.op == Op::conv && is_pointwise(graph, anchor);
  if (anchor.op != Op::matmul && !conv) return std::nullopt;
  const Shape& shape = graph.shape(anchor.output());
  const Shape& right = graph.shape(anchor.inputs[1]);
  Product product{&anchor, graph.dtype(anchor.output())};
  product.row_axes = result_order(graph, anchor);
  product.column_axis = product.row_axes.back();
  product.row_axes.pop_back();
  // Where all of the batch shares the right operand, it only makes the left one taller.
  if (!conv && tempra::product(std::span(right).first(right.size() - 2)) != 1) {
    product.batch_axes.assign(product.row_axes.begin(), product.row_axes.end() - 1);
    product.row_axes = {product.row_axes.back()};
  }
  product.batch = size_of(shape, product.batch_axes);
  product.m = size_of(shape, product.row_axes);
  product.n = shape[product.column_axis];
  product.k = conv ? right[1] : right[right.size() - 2];
  return product;
}

std::optional<Matrix> Product::result(const ir::Graph& graph, const sdk::View& view) const {
  return as_matrix(view, graph.shape(anchor->output()), {batch_axes, row_axes, {column_axis}});
}

std::optional<Matrix> Product::operand(const ir::Graph& graph, int side,
                                       const sdk::View& view) const {
  // The operand over the result's axes, with k in place of one of them.
  const Shape& own = graph.shape(anchor->inputs[side]);
  Shape shape = graph.shape(anchor->output());
  sdk::View spread = view;
  for (size_t i = 0; i < own.size(); ++i) {
    if (own[i] == 1) spread.strides[i] = 0;
  }
  spread.strides.insert(spread.strides.begin(), shape.size() - own.size(), 0);
  if (side == 0) {
    shape[column_axis] = k;
    return as_matrix(spread, shape, {batch_axes, row_axes, {column_axis}});
  }
  if (anchor->op == Op::conv) return as_matrix(spread, own, {{{}, {1}, {0}}});
  shape[column_axis - 1] = k;
  return as_matrix(spread, shape, {batch_axes, {column_axis - 1}, {column_axis}});
}

Shape Product::depth_major_strides(const ir::Graph& graph, int side) const {
  const Shape& shape = graph.shape(anchor->inputs[side]);
  auto rank = static_cast<int>(shape.size());
  if (anchor->op == Op::conv) return strides_in_order(shape, channels_last(rank));
  ir::Ints order(rank);
  std::iota(order.begin(), order.end(), 0);
  if (side == 1) std::swap(order[rank - 1], order[rank - 2]);
  return strides_in_order(shape, order);
}

bool is_elementwise_from(const ir::Graph& graph, ir::ValueId source, ir::ValueId target) {
  std::vector<bool> needed(graph.values.size());
  needed[target] = true;
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    if (!needed[node->output()] || node->output() == source) continue;
    if (sdk::is_anchor(*node)) return false;
    for (ir::ValueId input : node->inputs) needed[input] = true;
  }
  return true;
}

bool is_one_layer(const ir::Graph& graph, const ir::Node& anchor) {
  if (graph.outputs.size() > 1) return false;
  if (anchor.op == Op::scatter) return true;
  bool takes_views = anchor.op == Op::matmul || anchor.op == Op::conv ||
                     anchor.op == Op::attention || anchor.op == Op::window_reduce;
  for (ir::ValueId operand : takes_views ? anchor.inputs : std::vector<ir::ValueId>()) {
    const ir::Node* node = graph.producer(operand);
    while (node != nullptr && ir::is_view(node->op)) node = graph.producer(node->inputs[0]);
    if (node != nullptr && node->op != Op::constant) return false;
  }
  return sdk::lower_epilogue({graph}, anchor, {graph.outputs[0]}).has_value();
}

bool is_plain_convolution(const sdk::Region& region, const ir::Node& anchor) {
  const ir::Graph& graph = region.graph;
  const Shape& shape = graph.shape(anchor.output());
  if (anchor.op != Op::conv || graph.shape(graph.outputs[0]) != shape) return false;
  auto program = sdk::lower_epilogue({graph}, anchor, {graph.outputs[0]});
  if (!program) return false;
  auto rank = static_cast<int>(shape.size());
  auto view = sdk::address_view(*program, program->stores[0].address, rank);
  return view && has_strides(*view, shape, dense_strides(shape)) &&
         !has_strides(*view, shape, strides_in_order(shape, channels_last(rank)));
}

}  // namespace tempra::cuda
