// Recognizes softmax(scale * q k' + mask) v.
#include <algorithm>
#include <cmath>

#include "base/dtype.h"
#include "passes/layout.h"
#include "passes/masks.h"
#include "passes/rules.h"

namespace tempra::passes {
namespace {

/// Whether `x` regroups the leading axes of its operand, or changes its float type.
bool keeps_matrices(Expr x) {
  if (x.is(Opcode::cast)) return is_float(x[0].dtype());
  return x.is(Op::reshape) && x[0].rank() >= 2 && x.rank() >= 2 && x[0].dim(-1) == x.dim(-1) &&
         x[0].dim(-2) == x.dim(-2) && product(x[0].shape()) == product(x.shape());
}

/// The number that `x` multiplies its first operand by, if it is positive.
std::optional<double> factor_of(Expr x) {
  if (!x.is(Opcode::mul) && !x.is(Opcode::div)) return std::nullopt;
  double c = x[1].scalar().value_or(0);
  if (!(c > 0) || std::isinf(c) || x[0].shape() != x.shape()) return std::nullopt;
  return x.is(Opcode::mul) ? c : 1 / c;
}

/// `x` without the factors that it was scaled by, which go into `scale`.
Expr unscale(Expr x, double& scale, int depth = 12) {
  if (depth == 0) return x;
  if (auto factor = factor_of(x)) {
    scale *= *factor;
    return unscale(x[0], scale, depth - 1);
  }
  if (!x.is_view()) return x;
  Expr inner = unscale(x[0], scale, depth - 1);
  return inner == x[0] ? x : x.rebuilt({inner});
}

/// The way from q k' to the softmax.
struct Scores {
  Expr product;
  double scale = 1;
  std::vector<MaskStep> steps;  ///< In the order in which they are applied.
  std::vector<Shape> shapes;    ///< All that the scores have on the way.
};

std::optional<Scores> match_scores(Expr x, int depth = 8) {
  if (x.is(Op::matmul)) return Scores{x, 1, {}, {x.shape()}};
  if (depth == 0) return std::nullopt;
  auto factor = factor_of(x);
  if (factor || keeps_matrices(x)) {
    auto scores = match_scores(x[0], depth - 1);
    if (!scores) return std::nullopt;
    scores->scale *= factor.value_or(1);
    for (MaskStep& step : scores->steps) step.factor *= factor.value_or(1);
    scores->shapes.push_back(x.shape());
    return scores;
  }
  bool selects = x.is(Opcode::select);
  for (size_t i = 0; (selects || x.is(Opcode::add)) && i < 2; ++i) {
    Expr inner = x[selects + i];
    Expr other = x[selects + 1 - i];
    if (inner.shape() != x.shape() || (selects && !other.scalar())) continue;
    auto scores = match_scores(inner, depth - 1);
    if (!scores) continue;
    Expr mask = !selects ? other : i == 0 ? x[0] : map(Opcode::bit_not, {x[0]});
    scores->steps.push_back({mask.broadcast(x.shape()), selects ? other.scalar() : std::nullopt});
    return scores;
  }
  return std::nullopt;
}

/// The scores' shape as [batch, heads, m, n].
Shape four_axes(const Scores& scores, Expr q) {
  for (const Shape& shape : scores.shapes) {
    if (shape.size() == 4) return shape;
  }
  Shape shape = scores.product.shape();
  Dim count = product(std::span(shape).first(shape.size() - 2));
  Dim heads = shape.size() > 4 ? shape[shape.size() - 3] : 1;
  auto axes = trace_view(q).layout.axes();
  if (shape.size() == 3 && axes && q.rank() == 3 && !(*axes)[0].empty()) {
    // Heads lie side by side within a row of the projection.
    const Piece& inner = (*axes)[0].back();
    if ((*axes)[0].size() > 1 || inner.stride == q.dim(2)) heads = inner.size;
  }
  return {floor_div(count, heads), heads, shape[shape.size() - 2], shape.back()};
}

/// An operand of `product`, with the scores' batch and head axes.
Expr with_heads(Expr x, Expr product, const Shape& scores) {
  Shape full = product.shape();
  full[full.size() - 2] = x.dim(-2);
  full.back() = x.dim(-1);
  return x.broadcast(full).reshape({scores[0], scores[1], x.dim(-2), x.dim(-1)});
}

/// Keys or values without the copies of each head that were made to match the queries.
Expr distinct_heads(Expr x) {
  View view = trace_view(x);
  auto axes = view.layout.axes();
  if (!axes || (*axes)[1].empty() || (*axes)[1].back().stride != 0) return x;
  (*axes)[1].pop_back();
  return build_view({view.base, Layout::of(*axes, view.layout.offset)}).value_or(x);
}

Expr make_attention(Expr q, Expr k, Expr v, const Mask& mask, ir::AttentionOptions options) {
  options.guard = options.guard && (mask.may_hide_rows || options.causal);
  options.causal = options.causal || mask.causal;
  Expr fewer_keys = distinct_heads(k);
  Expr fewer_values = distinct_heads(v);
  bool grouped = fewer_keys.dim(1) == fewer_values.dim(1);
  auto mask_id = mask.value ? std::optional(mask.value->id) : std::nullopt;
  return q.with(q.builder->attention(q.id, (grouped ? fewer_keys : k).id,
                                     (grouped ? fewer_values : v).id, mask_id, options));
}

/// For an attention node that the model has already.
std::optional<Expr> simplify_mask(Expr x) {
  ir::AttentionOptions options{x.node().real("scale"), x.node().integer("causal") != 0,
                               x.node().integer("guard") != 0};
  Shape shape = {x.dim(0), x.dim(1), x.dim(2), x[1].dim(2)};
  std::vector<MaskStep> steps;
  if (x.node().inputs.size() == 4) {
    bool logical = x[3].dtype() == DType::boolean;
    steps.push_back({x[3].broadcast(shape), logical ? std::optional(-HUGE_VAL) : std::nullopt});
  }
  std::optional<Mask> mask = combine_masks(steps, shape);
  return mask ? std::optional(make_attention(x[0], x[1], x[2], *mask, options)) : std::nullopt;
}

}  // namespace

std::optional<Expr> recognize_attention(Expr x) {
  if (x.is(Op::attention)) return simplify_mask(x);
  if (!x.is(Op::matmul)) return std::nullopt;
  ir::AttentionOptions options;
  Expr weights = x[0];
  // Where something else reads the weights, they must be computed anyway.
  int readers = 1;
  while (weights.has_uses(readers) && !weights.is(Op::softmax)) {
    if (keeps_matrices(weights)) {
      weights = weights[0];
      readers = 1;
    } else if (weights.is(Opcode::select) && weights[0].is(Opcode::is_nan) &&
               weights[0][0] == weights[2] && weights[1].scalar() == 0) {
      options.guard = true;
      weights = weights[2];
      readers = 2;
    } else {
      return std::nullopt;
    }
  }
  auto scores = weights.has_uses(readers) ? match_scores(weights[0]) : std::nullopt;
  if (!scores || scores->product.dtype() != x.dtype()) return std::nullopt;
  Shape result = x.shape();
  result.back() = x[0].dim(-1);
  if (product(result) != product(x[0].shape()) || product(result) == 0) return std::nullopt;
  scores->shapes.push_back(result);

  options.scale = scores->scale;
  Expr q = unscale(scores->product[0], options.scale);
  Expr k = unscale(scores->product[1], options.scale);
  Shape shape = four_axes(*scores, q);
  for (MaskStep& step : scores->steps) step.mask = step.mask.reshape(shape);
  std::optional<Mask> mask = combine_masks(scores->steps, shape);
  if (!mask) return std::nullopt;
  q = with_heads(q, scores->product, shape);
  k = with_heads(k, scores->product, shape).transpose({0, 1, 3, 2});
  return make_attention(q, k, with_heads(x[1], x, shape), *mask, options).reshape(x.shape());
}

}  // namespace tempra::passes
