// Recognizes GELU, softmax and the norms in primitives.
#include <algorithm>
#include <cmath>
#include <map>
#include <numbers>

#include "base/dtype.h"
#include "passes/rules.h"

namespace tempra::passes {
namespace {

using Result = std::optional<Expr>;

/// Coefficients by the powers of two variables. Any order of sums and products gives the same.
using Polynomial = std::map<std::pair<int, int>, double>;

std::optional<Polynomial> expand(Expr value, Expr x, Expr y, int depth = 7) {
  if (value == x) return Polynomial{{{1, 0}, 1}};
  if (value == y) return Polynomial{{{0, 1}, 1}};
  if (auto number = value.scalar()) return Polynomial{{{0, 0}, *number}};
  bool divides = value.is(Opcode::div) && value[1].scalar();
  if (depth == 0 || !(divides || value.is(Opcode::add) || value.is(Opcode::mul))) return {};
  auto a = expand(value[0], x, y, depth - 1);
  auto b = a ? expand(value[1], x, y, depth - 1) : std::nullopt;
  if (!b) return std::nullopt;
  if (value.is(Opcode::add)) {
    for (const auto& [powers, coefficient] : *b) (*a)[powers] += coefficient;
    return a;
  }
  Polynomial result;
  for (const auto& [p, c] : *a) {
    for (const auto& [q, d] : *b) {
      result[{p.first + q.first, p.second + q.second}] += divides ? c / d : c * d;
    }
  }
  return result;
}

bool matches(const std::optional<Polynomial>& found, const Polynomial& wanted, DType dtype) {
  // Models write these constants to five or six digits, or round them to their type.
  double tolerance = dtype == DType::bfloat16  ? 1e-2
                     : dtype == DType::float16 ? 2e-3
                     : dtype == DType::float32 ? 1e-5
                                               : 1e-14;
  auto close = [&](const auto& a, const auto& b) {
    return a.first == b.first && std::fabs(a.second - b.second) <= tolerance * b.second;
  };
  return found && std::equal(found->begin(), found->end(), wanted.begin(), wanted.end(), close);
}

/// The values that sums and products near `value` are made of.
void collect_terms(Expr value, int depth, std::vector<Expr>& terms) {
  if (depth == 0 || !(value.is(Opcode::add) || value.is(Opcode::mul) || value.is(Opcode::div)))
    return;
  for (size_t i = 0; i < 2; ++i) {
    terms.push_back(value[i]);
    collect_terms(value[i], depth - 1, terms);
  }
}

/// x (1 + erf(x / sqrt 2)) / 2, or the same with a tanh of a cubic.
Result recognize_gelu(Expr root) {
  const double slope = std::sqrt(2 / std::numbers::pi);
  std::vector<Expr> terms;
  collect_terms(root, 4, terms);
  for (Expr curve : terms) {
    bool exact = curve.is(Opcode::erf);
    if (!exact && !curve.is(Opcode::tanh)) continue;
    Polynomial argument = exact ? Polynomial{{{1, 0}, 1 / std::numbers::sqrt2}}
                                : Polynomial{{{1, 0}, slope}, {{3, 0}, slope * 0.044715}};
    for (Expr x : terms) {
      if (x.shape() == root.shape() && matches(expand(curve[0], x, curve), argument, x.dtype()) &&
          matches(expand(root, x, curve), {{{1, 0}, 0.5}, {{1, 1}, 0.5}}, x.dtype())) {
        return map(exact ? Opcode::gelu : Opcode::gelu_tanh, {x});
      }
    }
  }
  return std::nullopt;
}

/// Whether `value` is this reduction of `x` over `axes`.
bool reduces(Expr value, Reduction reduction, Expr x, const Ints& axes) {
  return value.is(reduction) && value[0] == x && value.node().ints("axes") == axes;
}

/// Applies `change`, which works on the last axis, over `axes`.
template <typename Change>
Expr over_axes(Expr x, const Ints& axes, Change change) {
  Ints perm;
  Shape rows;
  Dim length = 1;
  for (int i = 0; i < x.rank(); ++i) {
    if (std::count(axes.begin(), axes.end(), i) > 0) {
      length = length * x.dim(i);
    } else {
      perm.push_back(i);
      rows.push_back(x.dim(i));
    }
  }
  perm.insert(perm.end(), axes.begin(), axes.end());
  rows.push_back(length);
  Expr moved = x.transpose(perm);
  return x.with(change(moved.reshape(rows).id)).reshape(moved.shape()).transpose(ir::inverse(perm));
}

Result recognize_softmax(Expr top, Expr bottom) {
  if (!top.is(Opcode::exp) || !bottom.is(Reduction::sum) || bottom[0] != top) return std::nullopt;
  Ints axes = bottom.node().ints("axes");
  Expr x = top[0];
  if (x.is(Opcode::sub) && reduces(x[1], Reduction::max, x[0], axes)) x = x[0];
  return over_axes(x, axes, [&](ValueId rows) { return x.builder->softmax(rows); });
}

bool is_square(Expr value, Expr x) {
  return value.is(Opcode::mul) && value[0] == x && value[1] == x;
}

/// y / sqrt(variance + epsilon), given what is under the root.
Result recognize_norm(Expr y, Expr variance) {
  double epsilon = 0;
  if (variance.is(Opcode::add) && variance[1].scalar()) {
    epsilon = *variance[1].scalar();
    variance = variance[0];
  }
  bool centered = y.is(Opcode::sub) && y[1].is(Reduction::mean) && y[1][0] == y[0];
  Expr spread = variance.is(Opcode::relu) ? variance[0] : variance;
  // The variance may also be the mean square less the squared mean.
  bool from_moments = centered && spread.is(Opcode::sub) && is_square(spread[1], y[1]);
  if (from_moments) spread = spread[0];
  if (!spread.is(Reduction::mean) || !is_square(spread[0], from_moments ? y[0] : y)) return {};
  Ints axes = spread.node().ints("axes");
  centered = centered && y[1].node().ints("axes") == axes;
  if (from_moments && !centered) return std::nullopt;
  return over_axes(centered ? y[0] : y, axes,
                   [&](ValueId rows) { return y.builder->normalize(rows, epsilon, centered); });
}

Result recognize_quotient(Expr top, Expr bottom) {
  if (bottom.is(Opcode::sqrt) || (bottom.is(Opcode::pow) && bottom[1].scalar() == 0.5)) {
    return recognize_norm(top, bottom[0]);
  }
  return recognize_softmax(top, bottom);
}

Result recognize(Expr x) {
  Result found = x.is(Opcode::div) ? recognize_quotient(x[0], x[1]) : std::nullopt;
  for (size_t i = 0; !found && x.is(Opcode::mul) && i < 2; ++i) {
    Expr factor = x[1 - i];
    if (factor.is(Opcode::div) && factor[0].scalar() == 1)
      found = recognize_quotient(x[i], factor[1]);
    if (factor.is(Opcode::pow) && factor[1].scalar() == -0.5)
      found = recognize_norm(x[i], factor[0]);
  }
  return found ? found : recognize_gelu(x);
}

}  // namespace

std::optional<Expr> recognize_composites(Expr x) {
  return x.is(Op::map) && is_float(x.dtype()) ? recognize(x) : std::nullopt;
}

}  // namespace tempra::passes
