#include <algorithm>
#include <cmath>

#include "onnx/call.h"

namespace tempra::onnx {
namespace {

Value drop_axes(Call& c, Value reduced, const Ints& axes) {
  if (c.flag("keepdims", true)) return reduced;
  Shape kept;
  for (int64_t i = 0; i < reduced.rank(); ++i) {
    if (std::count(axes.begin(), axes.end(), i) == 0) kept.push_back(reduced.dim(i));
  }
  return reduced.reshape(kept);
}

/// Applies `reduce`, which keeps the axes, over those that the node names.
Results over_axes(Call& c, Value (*reduce)(Value x, const Ints& axes)) {
  Value x = c[0];
  Ints axes = c.ints_or_input("axes", 1).value_or(Ints());
  if (!c.flag("noop_with_empty_axes") && axes.empty()) axes = axes_between(0, x.rank());
  for (int64_t& axis : axes) axis = x.axis(axis);
  std::sort(axes.begin(), axes.end());
  axes.erase(std::unique(axes.begin(), axes.end()), axes.end());
  return drop_axes(c, reduce(x, axes).cast(x.dtype()), axes);
}

template <Reduction reduction>
Results plain(Call& c) {
  return over_axes(c, [](Value x, const Ints& axes) { return x.reduce(reduction, axes); });
}

template <Value (*reduce)(Value, const Ints&)>
Results compound(Call& c) {
  return over_axes(c, reduce);
}

Value real(Value x) { return is_float(x.dtype()) ? x.wide() : x.cast(DType::float64); }
Value sum(Value x, const Ints& axes) { return x.reduce(Reduction::sum, axes); }
Value sum_square(Value x, const Ints& axes) { return sum(x.wide() * x.wide(), axes); }
Value l1(Value x, const Ints& axes) { return sum(x.map(Opcode::abs), axes); }
Value l2(Value x, const Ints& axes) { return sum_square(real(x), axes).map(Opcode::sqrt); }
Value log_sum(Value x, const Ints& axes) { return sum(real(x), axes).map(Opcode::log); }

Value log_sum_exp(Value x, const Ints& axes) {
  x = real(x);
  Value largest = x.reduce(Reduction::max, axes);
  Value shift = where(largest.map(Opcode::abs) < INFINITY, largest, 0);
  return log_sum((x - shift).map(Opcode::exp), axes) + shift;
}

template <Reduction reduction>
Results extreme_index(Call& c) {
  Value x = c[0];
  int64_t axis = x.axis(c.integer("axis", 0));
  Value index = c.flag("select_last_index")
                    ? x.number(x.dim(axis) - 1) - x.flip(axis).reduce(reduction, {axis})
                    : x.reduce(reduction, {axis});
  return drop_axes(c, index, {axis});
}

Results cumulative_sum(Call& c) {
  Value x = c[0];
  int64_t axis = x.axis(c.fixed(1, "the axis").at(0));
  bool reverse = c.flag("reverse");
  if (reverse) x = x.flip(axis);
  if (c.flag("exclusive")) {
    Shape before(x.rank(), 0);
    Shape after(x.rank(), 0);
    before[axis] = 1;
    after[axis] = -1;
    x = x.pad(x.like(0), before, after);
  }
  x = x.with(c.builder.prefix_scan(x.id, axis));
  return reverse ? x.flip(axis) : x;
}

template <Reduction reduction>
Results global_pool(Call& c) {
  return c[0].reduce(reduction, axes_between(2, c[0].rank()));
}

constexpr Lowering kOperators[] = {
    {"ArgMax", extreme_index<Reduction::argmax>},
    {"ArgMin", extreme_index<Reduction::argmin>},
    {"CumSum", cumulative_sum},
    {"GlobalAveragePool", global_pool<Reduction::mean>},
    {"GlobalMaxPool", global_pool<Reduction::max>},
    {"ReduceL1", compound<l1>},
    {"ReduceL2", compound<l2>},
    {"ReduceLogSum", compound<log_sum>},
    {"ReduceLogSumExp", compound<log_sum_exp>},
    {"ReduceMax", plain<Reduction::max>},
    {"ReduceMean", plain<Reduction::mean>},
    {"ReduceMin", plain<Reduction::min>},
    {"ReduceProd", plain<Reduction::product>},
    {"ReduceSum", plain<Reduction::sum>},
    {"ReduceSumSquare", compound<sum_square>},
};

}  // namespace

std::span<const Lowering> reduction_operators() { return kOperators; }

}  // namespace tempra::onnx
