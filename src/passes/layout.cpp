#include "passes/layout.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "base/dtype.h"

namespace tempra::passes {
namespace {

/// Drops pieces of size 1, and joins neighbours that step as one.
std::vector<Piece> coalesce(const std::vector<Piece>& pieces) {
  std::vector<Piece> joined;
  for (const Piece& piece : pieces) {
    if (piece.size == 1) continue;
    if (!joined.empty() && joined.back().stride == piece.size * piece.stride) {
      joined.back() = {joined.back().size * piece.size, piece.stride};
    } else {
      joined.push_back(piece);
    }
  }
  return joined;
}

bool repeats(const std::vector<Piece>& axis) { return axis.size() == 1 && axis[0].stride == 0; }

/// A view as a reshape to `whole`, a slice, a transpose, a broadcast to `spread` and a reshape.
struct Spelling {
  Shape whole;
  Shape starts;
  Shape sliced;
  Ints perm;
  Shape permuted;
  Shape spread;

  bool moves() const {
    Ints order;
    for (int64_t axis : perm) {
      if (sliced[axis] != 1) order.push_back(axis);
    }
    return !std::is_sorted(order.begin(), order.end());
  }
};

std::optional<Spelling> spell(std::vector<Piece> pieces, Dim offset, const Dim& total) {
  // The base's axes: one for each piece that does not step, then the others by falling stride.
  auto steps = [&](int64_t i) { return pieces[i].stride != 0; };
  Dim least = total;
  std::vector<int64_t> order;
  for (int64_t i = 0; i < std::ssize(pieces); ++i) {
    auto place = std::find_if(order.begin(), order.end(), [&](int64_t other) {
      return steps(other) && (!steps(i) || exact_div(pieces[i].stride, pieces[other].stride));
    });
    order.insert(place, i);
  }
  Spelling spelling;
  for (int64_t i : order) {
    auto size = steps(i) ? exact_div(least, pieces[i].stride) : Dim(1);
    if (!size || size->upper() < 1) return std::nullopt;
    if (steps(i)) least = pieces[i].stride;
    spelling.whole.push_back(*size);
    spelling.sliced.push_back(steps(i) ? pieces[i].size : 1);
  }
  if (least != 1) {
    order.push_back(std::ssize(pieces));
    pieces.push_back({1, 1});
    spelling.whole.push_back(least);
    spelling.sliced.emplace_back(1);
  }
  spelling.starts.resize(order.size());
  for (size_t i = order.size(); i-- > 0;) {
    const Dim& size = spelling.whole[i];
    if (spelling.sliced[i] == size) {
      auto rest = exact_div(offset, size);
      if (!rest) return std::nullopt;
      offset = *rest;
      continue;
    }
    Dim outer = size.is_constant() ? floor_div(offset, size) : 0;
    Dim start = spelling.starts[i] = offset - outer * size;
    if (!provably_le(0, start) || !provably_le(start + spelling.sliced[i], size))
      return std::nullopt;
    offset = outer;
  }
  if (offset != 0) return std::nullopt;
  spelling.perm = ir::inverse(order);
  for (size_t i = 0; i < pieces.size(); ++i) {
    spelling.permuted.push_back(spelling.sliced[spelling.perm[i]]);
    spelling.spread.push_back(pieces[i].size);
  }
  return spelling;
}

/// Whether every slice of the tensor along this axis equals the first.
bool is_uniform(const Tensor& tensor, size_t axis) {
  size_t inner = dtype_size(tensor.dtype());
  for (size_t i = axis + 1; i < tensor.shape().size(); ++i) inner *= tensor.shape()[i];
  size_t block = inner * tensor.shape()[axis];
  for (size_t at = 0; at < tensor.byte_size(); at += block) {
    const char* first = tensor.data<char>() + at;
    if (std::memcmp(first, first + inner, block - inner) != 0) return false;
  }
  return true;
}

Expr shrink_constant(Expr x) {
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (x.dim(axis).value() > 1 && is_uniform(x.node().tensor(), axis)) {
      x = x.with(x.builder->narrow(x.id, axis, 0, 1));
    }
  }
  return x;
}

}  // namespace

Layout Layout::dense(const Shape& shape) { return {shape, coalesce({{product(shape), 1}}), 0}; }

Layout Layout::of(const Axes& axes, Dim offset) {
  Layout layout{{}, {}, std::move(offset)};
  for (const auto& axis : axes) {
    Dim& size = layout.shape.emplace_back(1);
    for (const Piece& piece : axis) size = size * piece.size;
    layout.pieces.insert(layout.pieces.end(), axis.begin(), axis.end());
  }
  layout.pieces = coalesce(layout.pieces);
  return layout;
}

std::optional<Layout::Axes> Layout::axes() const {
  Axes result(shape.size());
  std::vector<Piece> left = pieces;
  for (size_t i = shape.size(); i-- > 0;) {
    if (shape[i] == 0) return std::nullopt;
    for (Dim rest = shape[i]; rest != 1;) {
      if (left.empty()) return std::nullopt;
      Piece piece = left.back();
      left.pop_back();
      if (auto outer = exact_div(rest, piece.size)) {
        rest = *outer;
      } else if (auto spare = exact_div(piece.size, rest)) {
        left.push_back({*spare, piece.stride * rest});
        piece.size = std::exchange(rest, 1);
      } else {
        return std::nullopt;
      }
      result[i].insert(result[i].begin(), piece);
    }
  }
  return left.empty() ? std::optional(result) : std::nullopt;
}

std::optional<Shape> Layout::strides() const {
  auto all = axes();
  if (!all) return std::nullopt;
  Shape result;
  for (const auto& axis : *all) {
    if (axis.size() > 1) return std::nullopt;
    result.push_back(axis.empty() ? 0 : axis[0].stride);
  }
  return result;
}

std::optional<Layout> Layout::through(const Node& view) const {
  if (view.op == Op::reshape) {
    if (product(view.dims("shape")) != product(shape)) return std::nullopt;
    return Layout{view.dims("shape"), pieces, offset};
  }
  auto from = axes();
  if (!from) return std::nullopt;
  Axes to;
  Dim start = offset;
  if (view.op == Op::transpose) {
    for (int64_t axis : view.ints("perm")) to.push_back((*from)[axis]);
    return of(to, start);
  }
  const Shape& sizes = view.dims("shape");
  size_t added = sizes.size() - shape.size();
  for (size_t i = 0; i < sizes.size(); ++i) {
    Dim size = i < added ? 1 : shape[i - added];
    std::vector<Piece> axis = i < added ? std::vector<Piece>() : (*from)[i - added];
    Dim first = view.op == Op::slice ? view.dims("starts")[i] : 0;
    Dim step = view.op == Op::slice ? view.dims("steps")[i] : 1;
    if (size != sizes[i] || first != 0 || step != 1) {
      if (axis.size() > (view.op == Op::slice ? 1 : 0)) return std::nullopt;
      Dim stride = axis.empty() ? 0 : axis[0].stride;
      start = start + first * stride;
      axis = {{sizes[i], stride * step}};
    }
    to.push_back(axis);
  }
  return of(to, start);
}

std::optional<std::pair<Dim, Dim>> Layout::range() const {
  std::pair ends(offset, offset);
  for (const Piece& piece : pieces) {
    if (piece.stride.lower() < 0 && piece.stride.upper() > 0) return std::nullopt;
    Dim& end = piece.stride.lower() < 0 ? ends.first : ends.second;
    end = end + (piece.size - 1) * piece.stride;
  }
  return ends;
}

View trace_view(Expr x) {
  constexpr size_t kLongest = 12;
  std::vector<Expr> chain = {x};
  while (chain.back().is_view() && chain.size() <= kLongest) chain.push_back(chain.back()[0]);
  for (size_t depth = chain.size() - 1;; --depth) {
    std::optional<Layout> layout = Layout::dense(chain[depth].shape());
    for (size_t i = depth; layout && i-- > 0;) layout = layout->through(chain[i].node());
    if (layout) return {chain[depth], *layout, static_cast<int>(depth)};
  }
}

std::optional<Expr> build_view(const View& view, int most_nodes) {
  const Layout& layout = view.layout;
  Shape from = view.base.shape();
  auto axes = layout.axes();
  std::vector<Piece> pieces = axes ? std::vector<Piece>() : layout.pieces;
  for (const auto& axis : axes.value_or(Layout::Axes())) {
    if (axis.empty()) pieces.push_back({1, 0});
    pieces.insert(pieces.end(), axis.begin(), axis.end());
  }
  if (product(from) == 0 || product(layout.shape) == 0) return std::nullopt;
  auto s = spell(pieces, layout.offset, product(from));
  if (!s) return std::nullopt;
  bool slices = s->sliced != s->whole;
  bool moves = s->moves();
  bool spreads = s->spread != s->permuted;
  int count = slices + moves + spreads;
  Shape shape = from;
  auto reshape_to = [&](const Shape& to) { count += std::exchange(shape, to) != to; };
  if (slices || moves) reshape_to(s->whole);
  if (slices || moves) shape = moves ? s->permuted : s->sliced;
  if (spreads) reshape_to(s->permuted);
  if (spreads) shape = s->spread;
  reshape_to(layout.shape);
  if (count > most_nodes) return std::nullopt;

  Expr x = view.base;
  Rewriter::Verbatim verbatim(*x.builder);
  if (slices || moves) {
    x = x.with(
        x.builder->slice(x.reshape(s->whole).id, s->starts, Ints(s->whole.size(), 1), s->sliced));
  }
  if (moves) x = x.transpose(s->perm);
  if (spreads) x = x.reshape(s->permuted).broadcast(s->spread);
  return x.reshape(layout.shape);
}

Expr strip_broadcast(Expr x) {
  if (x.is(Op::constant)) return shrink_constant(x);
  if (!x.is_view()) return x;
  Expr source = x;
  while (source.is_view()) source = source[0];
  if (source.is(Op::constant)) {
    source = shrink_constant(source);
    if (source.scalar()) return source.reshape({});
  }
  View view = trace_view(x);
  auto axes = view.layout.axes();
  if (!axes || std::none_of(axes->begin(), axes->end(), repeats)) return x;
  for (auto& axis : *axes) {
    if (repeats(axis)) axis.clear();
  }
  Layout smaller = Layout::of(*axes, view.layout.offset);
  bool is_direct = x.is(Op::broadcast) && product(x[0].shape()) == product(smaller.shape);
  x = is_direct ? x[0] : build_view({view.base, smaller}).value_or(x);
  return x.is(Op::constant) ? shrink_constant(x) : x;
}

}  // namespace tempra::passes
