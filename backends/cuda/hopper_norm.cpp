#include "cuda/hopper_norm.h"

#include "base/dtype.h"
#include "base/error.h"
#include "cuda/hopper_weights.h"

namespace tempra::cuda {
namespace {

using ir::Opcode;
using sdk::Instruction;

/// Takes an epilogue apart from its end.
class Terms {
 public:
  Terms(const sdk::Region& region, const sdk::LoopProgram& program)
      : region_(region), program_(program), at_(program.stores[0].value) {}

  /// The weight along the columns that the last operation applies, if that is `fn`.
  std::optional<RowNorm::Vector> take(Opcode fn) {
    const Instruction& it = under_casts(at_);
    for (int side = 0; it.kind == Instruction::apply && it.fn == fn && side < 2; ++side) {
      const Instruction& load = program_.instructions[it.operands[side]];
      if (!is_column_weight(load)) continue;
      at_ = it.operands[1 - side];
      return {{region_.input_index(load.buffer), load.address.offset.value(), load.dtype}};
    }
    return std::nullopt;
  }

  bool only_anchor_is_left() const { return under_casts(at_).kind == Instruction::anchor; }

 private:
  const Instruction& under_casts(sdk::Register value) const {
    const Instruction& it = program_.instructions[value];
    bool cast = it.kind == Instruction::apply && it.fn == Opcode::cast && is_float(it.dtype);
    return cast ? under_casts(it.operands[0]) : it;
  }

  bool is_column_weight(const Instruction& load) const {
    Shape steps(program_.loops.size(), 0);
    steps.back() = 1;
    return load.kind == Instruction::load && region_.is_constant(load.buffer) &&
           region_.input_index(load.buffer) < 64 && load.guard == sdk::kNoRegister &&
           load.address.steps == steps && load.address.indirect.empty() &&
           load.address.offset.is_constant();
  }

  const sdk::Region& region_;
  const sdk::LoopProgram& program_;
  sdk::Register at_;
};

}  // namespace

std::optional<RowNorm> RowNorm::of(const sdk::Region& region, const Windows& first,
                                   const Windows& second) {
  constexpr int kLanes = 8;
  const ir::Graph& graph = region.graph;
  const ir::Node& normalize = *sdk::find_anchors(graph)[1];
  DType dtype = graph.dtype(second.anchor->output());
  if (normalize.op != ir::Op::normalize || second.slides || !is_half(dtype) ||
      graph.dtype(first.anchor->output()) != dtype || first.columns != second.channels) {
    return std::nullopt;
  }
  RowNorm norm{normalize.inputs[0], second.channels, normalize.integer("center") != 0,
               normalize.real("epsilon")};
  const ir::Node* cast = graph.producer(norm.x, Opcode::cast);
  if (cast != nullptr && graph.dtype(norm.x) == DType::float32) norm.x = cast->inputs[0];
  auto in_order = [](const std::optional<Epilogue>& it) { return it && it->keeps_order(); };
  auto before = Epilogue::of(graph, *first.anchor, kLanes, {norm.x});
  Shape strides = Product::of(graph, *second.anchor).value().depth_major_strides(graph, 0);
  auto operand = Epilogue::of(graph, normalize, kLanes, {second.anchor->inputs[0], strides});
  if (graph.dtype(norm.x) != dtype || graph.shape(norm.x).back() != norm.depth ||
      !in_order(before) || !in_order(operand) ||
      operand.value().program.loops.back().extent != norm.depth) {
    return std::nullopt;
  }
  Terms terms(region, operand.value().program);
  norm.shift = terms.take(Opcode::add);
  norm.scale = terms.take(Opcode::mul);
  if (!terms.only_anchor_is_left()) return std::nullopt;

  bool gives_x = false;
  for (ir::ValueId output : std::span(graph.outputs).subspan(1)) {
    if (!gives_x && under_views(graph, output) == under_views(graph, norm.x)) {
      before = Epilogue::of(graph, *first.anchor, kLanes, {norm.x = output});
      gives_x = true;
    } else if (norm.stored || !(norm.stored = Epilogue::of(graph, normalize, kLanes, {output}))) {
      return std::nullopt;
    }
  }
  if (!in_order(before)) return std::nullopt;
  norm.before = before.value();
  return norm;
}

std::string RowNorm::source(const Windows& second) const {
  return fmt::format(
             "#define DEPTH {}\n#define CENTERED {}\n#define EPSILON {}\n#define TABLE {}\n", depth,
             centered, sdk::literal(DType::float32, epsilon), packed_bytes(second)) +
#include "hopper_norm.cuh.inc"
      ;
}

}  // namespace tempra::cuda
