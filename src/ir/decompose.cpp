#include <cmath>

#include "base/dtype.h"
#include "base/error.h"
#include "ir/builder.h"
#include "ir/elimination.h"

namespace tempra::ir {
namespace {

/// The parts may land in different regions, so what passes between them is kept wide.
ValueId widen(Builder& b, ValueId x) { return is_half(b.dtype(x)) ? b.cast(x, DType::float32) : x; }

ValueId over_rows(Builder& b, Reduction reduction, ValueId x) {
  return b.reduce(x, reduction, {b.rank(x) - 1});
}

ValueId softmax(Builder& b, ValueId x) {
  ValueId e = b.map(Opcode::exp, {b.map(Opcode::sub, {x, over_rows(b, Reduction::max, x)})});
  return b.map(Opcode::div, {e, over_rows(b, Reduction::sum, e)});
}

ValueId normalize(Builder& b, const Node& node, ValueId x) {
  if (node.integer("center") != 0) x = b.map(Opcode::sub, {x, over_rows(b, Reduction::mean, x)});
  ValueId variance = over_rows(b, Reduction::mean, b.map(Opcode::mul, {x, x}));
  ValueId padded = b.map(Opcode::add, {variance, b.scalar(b.dtype(x), node.real("epsilon"))});
  return b.map(Opcode::div, {x, b.map(Opcode::sqrt, {padded})});
}

ValueId repeat_heads(Builder& b, ValueId x, const Dim& heads) {
  Shape s = b.shape(x);
  if (s[1] == heads || s[1] == 1) return x;
  ValueId spread = b.broadcast(b.reshape(x, {s[0], s[1], 1, s[2], s[3]}),
                               {s[0], s[1], floor_div(heads, s[1]), s[2], s[3]});
  return b.reshape(spread, {s[0], heads, s[2], s[3]});
}

ValueId attention(Builder& b, const Node& node, const std::vector<ValueId>& inputs) {
  ValueId q = inputs[0];
  Dim heads = b.shape(q)[1];
  ValueId k = b.transpose(repeat_heads(b, inputs[1], heads), {0, 1, 3, 2});
  ValueId scores = widen(b, b.matmul(q, k));
  DType wide = b.dtype(scores);
  ValueId hidden = b.scalar(wide, -INFINITY);
  scores = b.map(Opcode::mul, {scores, b.scalar(wide, node.real("scale"))});
  if (inputs.size() == 4) {
    scores = b.dtype(inputs[3]) == DType::boolean
                 ? b.map(Opcode::select, {inputs[3], scores, hidden})
                 : b.map(Opcode::add, {scores, b.cast(inputs[3], wide)});
  }
  if (node.integer("causal") != 0) {
    Dim m = b.shape(scores)[2];
    Dim n = b.shape(scores)[3];
    ValueId last = b.map(Opcode::add, {b.iota({m, 1}, 0), b.dims({n - m}, {})});
    ValueId seen = b.map(Opcode::less_equal, {b.iota({1, n}, 1), last});
    scores = b.map(Opcode::select, {seen, scores, hidden});
  }
  ValueId weights = b.softmax(scores);
  if (node.integer("guard") != 0) {
    weights = b.map(Opcode::select, {b.map(Opcode::is_nan, {weights}), b.scalar(wide, 0), weights});
  }
  return b.matmul(b.cast(weights, b.dtype(q)), repeat_heads(b, inputs[2], heads));
}

}  // namespace

ValueId decompose(Builder& builder, const Node& composite, const std::vector<ValueId>& inputs) {
  DType dtype = builder.dtype(inputs.at(0));
  switch (composite.op) {
    case Op::softmax: return builder.cast(softmax(builder, widen(builder, inputs[0])), dtype);
    case Op::normalize:
      return builder.cast(normalize(builder, composite, widen(builder, inputs[0])), dtype);
    case Op::attention: return attention(builder, composite, inputs);
    case Op::determinant: return spell_determinant(builder, inputs[0]);
    case Op::inverse: return spell_inverse(builder, inputs[0]);
    default: fail(ErrorCode::internal, "{} is not a composite", composite.name());
  }
}

}  // namespace tempra::ir
