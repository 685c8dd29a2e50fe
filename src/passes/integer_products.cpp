// Turns products of small integers into float32 products, for which every back end has fast
// kernels, with the same results.
//
// float32 holds every whole number up to 2^24, so sums that cannot pass that are exact in any
// order. A longer sum is cut into chunks, which are added as integers. Operands are at most 2^11,
// which TF32 holds too.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/dtype.h"
#include "base/storage_types.h"
#include "passes/passes.h"
#include "passes/rewriter.h"
#include "reference/elements.h"

namespace tempra::passes {
namespace {

constexpr double kLargestOperand = 0x1p11;
constexpr double kLargestSum = 0x1p24;

struct Range {
  double low = 0;
  double high = 0;

  double reach() const { return std::max(-low, high); }
};

/// Calls `use` with each element's place and value.
template <typename Use>
void for_each_element(const Tensor& tensor, Use use) {
  constexpr int64_t kPiece = 1024;
  double piece[kPiece];
  for (int64_t at = 0; at < tensor.size(); at += kPiece) {
    int64_t count = std::min(kPiece, tensor.size() - at);
    reference::load(tensor, at, 1, count, piece);
    for (int64_t i = 0; i < count; ++i) use(at + i, piece[i]);
  }
}

/// Nothing unless `x` is known to hold small whole numbers. The range includes 0.
std::optional<Range> range_of(Expr x, int depth = 8) {
  DType dtype = x.dtype();
  if (dtype == DType::boolean) return Range{0, 1};
  if (dtype_size(dtype) == 1 && is_integer(carrier(dtype))) {
    return Range{lowest_value(dtype), highest_value(dtype)};
  }
  if (depth == 0 || is_storage(dtype) || is_half(dtype)) return std::nullopt;
  std::optional<Range> range;
  if (x.is(Op::constant)) {
    Range seen;
    bool whole = true;
    for_each_element(x.node().tensor(), [&](int64_t, double value) {
      seen = {std::min(seen.low, value), std::max(seen.high, value)};
      whole = whole && std::fabs(value) <= kLargestOperand && static_cast<int>(value) == value;
    });
    if (whole) range = seen;
  } else if (x.is(Opcode::cast) || x.is_view()) {
    range = range_of(x[0], depth - 1);
  } else if (x.is(Opcode::sub)) {
    auto a = range_of(x[0], depth - 1);
    auto b = range_of(x[1], depth - 1);
    if (a && b) range = {a->low - b->high, a->high - b->low};
  }
  if (!range || range->reach() > kLargestOperand) return std::nullopt;
  return is_unsigned(dtype) && range->low < 0 ? std::nullopt : range;
}

/// For a value that has a range. The subtraction of a zero point is done in floats too.
Expr as_floats(Expr x) {
  if (dtype_size(x.dtype()) == 1) return x.cast(DType::float32);
  if (x.is_view()) return x.rebuilt({as_floats(x[0])});
  return x.is(Opcode::sub) ? x.rebuilt({as_floats(x[0]), as_floats(x[1])}) : x.cast(DType::float32);
}

bool is_product(Expr x) { return x.is(Op::matmul) || x.is(Op::conv); }

/// The axis of a product's right operand along which its sums can be cut.
int depth_axis(Expr product) { return product.is(Op::conv) ? 1 : product[1].rank() - 2; }

/// The terms of a sum that each step along that axis brings.
Dim taps(Expr product) {
  Shape shape = product[1].shape();
  return product.is(Op::conv) ? tempra::product(std::span(shape).subspan(2)) : 1;
}

/// The most that the sizes of one output's weights add up to, within chunks of this length.
double heaviest_chunk(Expr product, int64_t length) {
  const Tensor& weights = product[1].node().tensor();
  size_t axis = depth_axis(product);
  int64_t depth = weights.shape()[axis];
  int64_t inner = reference::count_between(weights.shape(), axis + 1, weights.shape().size());
  bool slides = product.is(Op::conv);
  std::vector<double> sums(slides ? 1 : inner);
  double heaviest = 0;
  int64_t column = 0;
  int64_t step = 0;
  for_each_element(weights, [&](int64_t, double value) {
    heaviest = std::max(heaviest, sums[slides ? 0 : column] += std::fabs(value));
    if (++column < inner) return;
    column = 0;
    step = (step + 1) % depth;
    if (step % length == 0) std::fill(sums.begin(), sums.end(), 0);
  });
  return heaviest;
}

/// As few equal chunks as are exact, given that those of length `safe` are whatever they hold.
int64_t chunk_length(Expr product, int64_t safe, double left_reach) {
  constexpr int64_t kAlignment = 16;
  int64_t depth = product[1].dim(depth_axis(product)).value();
  if (safe >= kAlignment) safe -= safe % kAlignment;
  for (int64_t count = 1;; count += (count + 3) / 4) {
    int64_t length = (depth + count - 1) / count;
    if (count > 1 && safe >= kAlignment) length += (kAlignment - length % kAlignment) % kAlignment;
    if (length <= safe) return length;
    if (product[1].is(Op::constant) &&
        heaviest_chunk(product, length) * left_reach <= kLargestSum) {
      return length;
    }
  }
}

Expr narrow(Expr x, int axis, int64_t start, int64_t size) {
  return x.with(x.builder->narrow(x.id, axis, start, size));
}

/// The part of a product's left operand that meets these steps of the right one.
Expr left_part(Expr product, Expr a, int64_t start, int64_t size) {
  if (product.is(Op::matmul)) return narrow(a, a.rank() - 1, start, size);
  int64_t groups = product.node().integer("groups");
  if (groups == 1) return narrow(a, 1, start, size);
  Shape shape = a.shape();
  Shape grouped = shape;
  grouped[1] = product[1].dim(1);
  grouped.insert(grouped.begin() + 1, groups);
  shape[1] = groups * size;
  return narrow(a.reshape(grouped), 2, start, size).reshape(shape);
}

Expr in_chunks(Expr product, Expr a, Expr b, int64_t length) {
  int axis = depth_axis(product);
  int64_t depth = b.dim(axis).value();
  std::optional<Expr> total;
  for (int64_t start = 0; start < depth; start += length) {
    int64_t size = std::min(length, depth - start);
    Expr part = product.rebuilt({left_part(product, a, start, size), narrow(b, axis, start, size)});
    part = part.cast(product.dtype());
    total = total ? map(Opcode::add, {*total, part}) : part;
  }
  return total.value_or(product);
}

/// For a matrix product of any depth: the chunks are a further batch axis.
Expr in_batches(Expr product, Expr a, Expr b, int64_t longest) {
  Rewriter& builder = *product.builder;
  Dim depth = a.dim(-1);
  Dim length = min(max(depth, 1), longest);
  Dim count = ceil_div(depth, longest);
  int rank = product.rank();
  auto split = [&](Expr x, int axis) {
    Shape shape = x.at_rank(rank).shape();
    Shape after(rank, 0);
    after[axis] = count * length - depth;
    shape[axis] = length;
    shape.insert(shape.begin() + axis, count);
    return x.with(builder.pad(x.at_rank(rank).id, x.like(0).id, Shape(rank, 0), after))
        .reshape(shape);
  };
  Ints perm(rank + 1);
  std::iota(perm.begin(), perm.end(), 0);
  std::swap(perm[rank - 2], perm[rank - 1]);
  Expr parts = product.rebuilt({split(a, rank - 1).transpose(perm), split(b, rank - 2)});
  return parts.with(builder.reduce(parts.cast(product.dtype()).id, Reduction::sum, {rank - 2}))
      .reshape(product.shape());
}

bool is_integer_product(const ir::Graph& graph, const Node& node) {
  return (node.op == Op::matmul || node.op == Op::conv) &&
         graph.dtype(node.output()) == DType::int32;
}

/// The float product that `x` casts to int32 and back, if it is whole and fits.
std::optional<Expr> skip_integers(Expr x) {
  if (x.dtype() != DType::float32 || x[0].dtype() != DType::int32 || !x[0].is(Opcode::cast)) {
    return std::nullopt;
  }
  Expr product = x[0][0];
  if (!is_product(product) || product.dtype() != DType::float32) return std::nullopt;
  auto a = range_of(product[0]);
  auto b = a ? range_of(product[1]) : std::nullopt;
  auto terms = static_cast<double>((product[1].dim(depth_axis(product)) * taps(product)).upper());
  return a && b && a->reach() * b->reach() * terms < 0x1p31 ? std::optional(product) : std::nullopt;
}

std::optional<Expr> float_product(Expr x) {
  if (x.is(Opcode::cast)) return skip_integers(x);
  if (!is_product(x) || !is_integer_product(x.builder->graph(), x.node())) return std::nullopt;
  auto left = range_of(x[0]);
  auto right = range_of(x[1]);
  if (!left || !right) return std::nullopt;
  double step = left->reach() * right->reach() * static_cast<double>(taps(x).upper());
  auto safe = static_cast<int64_t>(kLargestSum / std::max(step, 1.0));
  Dim depth = x[1].dim(depth_axis(x));
  if (safe == 0 || (x.is(Op::conv) && !depth.is_constant())) return std::nullopt;
  Expr a = as_floats(x[0]);
  Expr b = as_floats(x[1]);
  if (depth.upper() <= safe) return x.rebuilt({a, b}).cast(x.dtype());
  if (!depth.is_constant()) return in_batches(x, a, b, safe);
  return in_chunks(x, a, b, chunk_length(x, safe, left->reach()));
}

}  // namespace

ir::Graph use_float_products(ir::Graph graph, const Trace& trace) {
  if (!ir::any_node(graph, is_integer_product)) return graph;
  graph = Rewriter::run(graph, float_product);
  if (trace) trace("integers", graph);
  return graph;
}

}  // namespace tempra::passes
