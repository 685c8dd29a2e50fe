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

/// A value as dense rows that the copy engine can read.
std::optional<sdk::View> find_rows(const ir::Graph& graph, ir::ValueId value) {
  const ir::Type& type = graph.type(value);
  auto view = sdk::find_view({graph}, value);
  if (!view || !has_strides(*view, type.shape, dense_strides(type.shape)) ||
      !is_vector_multiple(view->offset, type.dtype)) {
    return std::nullopt;
  }
  return sdk::View{view->buffer, view->offset, {type.shape.back()}};
}

}  // namespace

std::optional<RowNorm> RowNorm::of(const sdk::Region& region, const Windows& product) {
  constexpr int kLanes = 8;
  const ir::Graph& graph = region.graph;
  const ir::Node& anchor = *product.anchor;
  const ir::Node& normalize = *sdk::find_anchors(graph)[0];
  DType dtype = graph.dtype(anchor.output());
  if (normalize.op != ir::Op::normalize || product.slides || !is_half(dtype)) return std::nullopt;
  ir::ValueId x = normalize.inputs[0];
  const ir::Node* cast = graph.producer(x, Opcode::cast);
  if (cast != nullptr && graph.dtype(x) == DType::float32) x = cast->inputs[0];
  if (graph.dtype(x) != dtype || graph.shape(x).back() != product.channels) return std::nullopt;

  Shape strides = Product::of(graph, anchor).value().depth_major_strides(graph, 0);
  auto operand = Epilogue::of(graph, normalize, kLanes, {anchor.inputs[0], strides});
  auto rows = find_rows(graph, x);
  if (!rows || !operand || !operand->keeps_order() ||
      operand->program.loops.back().extent != product.channels) {
    return std::nullopt;
  }
  RowNorm norm{{*rows, {product.rows}},
               product.channels,
               normalize.integer("center") != 0,
               normalize.real("epsilon")};
  Terms terms(region, operand->program);
  norm.shift = terms.take(Opcode::add);
  norm.scale = terms.take(Opcode::mul);
  if (!terms.only_anchor_is_left() || graph.outputs.size() > 2) return std::nullopt;
  if (graph.outputs.size() == 1) return norm;
  norm.stored = Epilogue::of(graph, normalize, kLanes, {graph.outputs[1]});
  return norm.stored ? std::optional(norm) : std::nullopt;
}

std::string RowNorm::source(const Windows& product) const {
  return fmt::format(
             "#define NORMALIZED\n#define DEPTH {}\n#define CENTERED {}\n#define EPSILON {}\n"
             "#define TABLE {}\n{}",
             depth, centered, sdk::literal(DType::float32, epsilon), packed_bytes(product),
             stored ? "#define STORES_NORM\n" : "") +
#include "hopper_norm.cuh.inc"
      ;
}

}  // namespace tempra::cuda
