// Finds the integer tensors that are sums of positions, such as those made from iota.
#include "base/dtype.h"
#include "ir/infer.h"
#include "passes/layout.h"

namespace tempra::passes {
namespace {

Layout from_strides(const Shape& shape, const Shape& strides, const Dim& offset) {
  Layout::Axes axes;
  for (size_t i = 0; i < shape.size(); ++i) axes.push_back({{shape[i], strides[i]}});
  return Layout::of(axes, offset);
}

/// Whether sums and products of such numbers stay far from overflow.
bool is_modest(const Dim& number) {
  return !number.is_constant() ||
         (number.value() >= -Dim::kUnbounded && number.value() <= Dim::kUnbounded);
}

std::optional<Layout> constant_layout(const Tensor& tensor) {
  if (tensor.size() == 0 || !is_modest(get_integer(tensor, 0))) return std::nullopt;
  const Ints& shape = tensor.shape();
  Ints dense = evaluate(dense_strides(to_shape(shape)));
  int64_t first = get_integer(tensor, 0);
  Ints strides;
  for (size_t i = 0; i < shape.size(); ++i) {
    int64_t next = shape[i] > 1 ? get_integer(tensor, dense[i]) : first;
    if (!is_modest(next)) return std::nullopt;
    strides.push_back(next - first);
  }
  for (int64_t at = 0; at < tensor.size(); ++at) {
    int64_t expected = first;
    for (size_t i = 0; i < shape.size(); ++i) expected += at / dense[i] % shape[i] * strides[i];
    if (get_integer(tensor, at) != expected) return std::nullopt;
  }
  return from_strides(to_shape(shape), to_shape(strides), first);
}

std::optional<Layout> scaled(std::optional<Layout> layout, const Dim& factor,
                             const Dim& shift = 0) {
  if (!layout) return std::nullopt;
  for (Piece& piece : layout->pieces) {
    if (!is_modest(piece.stride = piece.stride * factor)) return std::nullopt;
  }
  layout->offset = layout->offset * factor + shift;
  return is_modest(layout->offset) ? layout : std::nullopt;
}

std::optional<Layout> sum(const std::optional<Layout>& a, const std::optional<Layout>& b) {
  auto shape = a && b ? ir::broadcast_shapes(a->shape, b->shape) : std::nullopt;
  if (!shape) return std::nullopt;
  Shape total(shape->size(), 0);
  for (const Layout* term : {&*a, &*b}) {
    auto strides = term->strides();
    if (!strides) return std::nullopt;
    size_t added = total.size() - strides->size();
    for (size_t i = added; i < total.size(); ++i) total[i] = total[i] + (*strides)[i - added];
  }
  return scaled(from_strides(*shape, total, a->offset + b->offset), 1);
}

/// Looks at a bounded number of nodes, so that a pass stays linear.
class Analysis {
 public:
  std::optional<Layout> values(Expr x) {
    bool is_index = x.dtype() == DType::int64 || x.dtype() == DType::int32;
    if (!is_index || --budget_ < 0) return std::nullopt;
    if (x.is(Op::constant)) return constant_layout(x.node().tensor());
    if (x.is(Op::dims) && product(x.shape()) == 1) {
      return Layout{x.shape(), {}, x.node().dims("values")[0]};
    }
    if (x.is(Op::iota)) {
      Shape strides(x.rank(), 0);
      strides[x.node().integer("axis")] = 1;
      return from_strides(x.shape(), strides, 0);
    }
    if (x.is_view()) return through(values(x[0]), x);
    if (x.is(Opcode::cast) && x.dtype() == DType::int64) return values(x[0]);
    if (x.is(Opcode::add)) return sum(values(x[0]), values(x[1]));
    if (x.is(Opcode::sub)) return difference(x[0], x[1]);
    for (int i = 0; x.is(Opcode::mul) && i < 2; ++i) {
      auto factor = x[1 - i].shape() == x.shape() ? values(x[i]) : std::nullopt;
      if (factor && factor->pieces.empty()) return scaled(values(x[1 - i]), factor->offset);
    }
    return std::nullopt;
  }

  std::optional<Layout> margin(Expr x) {
    if (--budget_ < 0) return std::nullopt;
    if (x.is_view()) return through(margin(x[0]), x);
    if (x.is(Opcode::less_equal)) return difference(x[1], x[0]);
    if (x.is(Opcode::less)) return scaled(difference(x[1], x[0]), 1, -1);
    if (x.is(Opcode::bit_not)) return scaled(margin(x[0]), -1, -1);
    return std::nullopt;
  }

 private:
  std::optional<Layout> difference(Expr a, Expr b) { return sum(values(a), scaled(values(b), -1)); }

  static std::optional<Layout> through(const std::optional<Layout>& layout, Expr view) {
    return layout ? layout->through(view.node()) : std::nullopt;
  }

  int budget_ = 100;
};

}  // namespace

std::optional<Layout> index_layout(Expr x) { return Analysis().values(x); }
std::optional<Layout> comparison_margin(Expr x) { return Analysis().margin(x); }

}  // namespace tempra::passes
