// Convolutions and pools.
#include <algorithm>

#include "onnx/call.h"

namespace tempra::onnx {
namespace {

enum AutoPad : size_t { kNotSet, kValid, kSameUpper, kSameLower };

/// A window and how it slides, as the node's attributes give them.
struct Window : ir::Sliding {
  Window(Call& c, Shape window) : sizes(std::move(window)) {
    size_t count = sizes.size();
    expect(count > 0 && c[0].rank() == std::ssize(sizes) + 2,
           "one window size for each spatial axis");
    strides = c.ints("strides", Ints(count, 1));
    dilations = c.ints("dilations", Ints(count, 1));
    Ints pads = c.ints("pads", Ints(2 * count, 0));
    expect(strides.size() == count && dilations.size() == count && pads.size() == 2 * count,
           "a stride, a dilation and two pads for each spatial axis");
    auto_pad = c.choice("auto_pad", {"NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"});
    for (size_t i = 0; i < count; ++i) {
      expect(strides[i] > 0 && dilations[i] > 0, "positive strides and dilations");
      expect(pads[i] >= 0 && pads[count + i] >= 0, "pads that are not negative");
      before.emplace_back(auto_pad == kNotSet ? pads[i] : 0);
      after.emplace_back(auto_pad == kNotSet ? pads[count + i] : 0);
    }
  }

  /// The pixels from the window's first to its last.
  Dim reach(size_t i) const { return (sizes[i] - 1) * dilations[i] + 1; }

  void share_padding(size_t i, const Dim& total) {
    Dim half = floor_div(total, 2);
    before[i] = auto_pad == kSameUpper ? half : total - half;
    after[i] = total - before[i];
  }

  /// Resolves SAME padding for sliding over `x`.
  void fit(Value x) {
    for (size_t i = 0; auto_pad >= kSameUpper && i < sizes.size(); ++i) {
      Dim size = x.dim(static_cast<int64_t>(i) + 2);
      share_padding(i, max((ceil_div(size, strides[i]) - 1) * strides[i] + reach(i) - size, 0));
    }
  }

  Shape sizes;
  size_t auto_pad = kNotSet;
};

Value checked(Value result) {
  require_sizes(*result.builder, result.shape(), "the input is smaller than the window, giving");
  return result;
}

Window weights_window(Call& c) {
  Shape sizes = c[1].dims(2, c[1].rank());
  if (c.find("kernel_shape") != nullptr && is_constant(sizes)) {
    expect(to_shape(c.ints("kernel_shape")) == sizes, "a kernel_shape that matches the weights");
  }
  return {c, sizes};
}

Value convolve(Call& c, Value x, Value w, const ir::Sliding& sliding, int64_t groups) {
  x = x.expect(Shape{x.dim(0), w.dim(1) * groups} + x.dims(2, x.rank()));
  Value y = checked(x.with(c.builder.conv(x.id, w.id, sliding, groups)));
  if (!c.has(2)) return y;
  return y + c[2].expect({y.dim(1)}).reshape(Shape{y.dim(1)} + Shape(y.rank() - 2, 1));
}

Results conv(Call& c) {
  Window window = weights_window(c);
  window.fit(c[0]);
  return convolve(c, c[0], c[1], window, c.integer("group", 1));
}

/// Puts `stride - 1` zeros after each element along an axis.
Value spread_out(Value x, int64_t axis, int64_t stride) {
  Shape shape = x.shape();
  shape[axis] = shape[axis] * stride;
  x = x.reshape({product(x.dims(0, axis + 1)), 1, product(x.dims(axis + 1, x.rank()))});
  return x.pad(x.like(0), {0, 0, 0}, {0, stride - 1, 0}).reshape(shape);
}

/// A plain convolution of the spread-out input with the flipped weights.
Results conv_transpose(Call& c) {
  Value x = c[0];
  Value w = c[1];
  Window window = weights_window(c);
  size_t count = window.sizes.size();
  Ints extra = c.ints("output_padding", Ints(count, 0));
  Ints wanted = c.ints("output_shape", Ints());
  Shape before(x.rank(), 0);
  Shape after(x.rank(), 0);
  for (size_t i = 0; i < count; ++i) {
    auto axis = static_cast<int64_t>(i) + 2;
    int64_t stride = window.strides[i];
    Dim full = (x.dim(axis) - 1) * stride + window.reach(i) + extra.at(i);
    if (!wanted.empty()) {
      window.share_padding(i, max(full - wanted.at(wanted.size() - count + i), 0));
      window.after[i] = full - window.before[i] - wanted[wanted.size() - count + i];
    } else if (window.auto_pad >= kSameUpper) {
      window.share_padding(i, full - x.dim(axis) * stride);
    }
    before[axis] = window.reach(i) - 1 - window.before[i];
    after[axis] = window.reach(i) - stride - window.after[i] + extra[i];
    x = spread_out(x, axis, stride);
    w = w.flip(axis);
  }
  int64_t groups = c.integer("group", 1);
  expect(groups > 0 && w.dim(0).divisible_by(groups), "channels that the groups divide");
  Dim width = floor_div(w.dim(0), groups);
  w = w.reshape(Shape{groups, width, w.dim(1)} + window.sizes)
          .move_axis(1, 2)
          .reshape(Shape{w.dim(1) * groups, width} + window.sizes);
  ir::Sliding dense{Ints(count, 1), window.dilations, Shape(count, 0), Shape(count, 0)};
  return convolve(c, x.pad(x.like(0), before, after), w, dense, groups);
}

/// A pool's window, and the same with the further padding that ceil_mode implies.
struct Pool {
  explicit Pool(Call& c) : window(c, to_shape(c.ints("kernel_shape"))) {
    window.fit(c[0]);
    sliding = window;
    if (!c.flag("ceil_mode") || window.auto_pad != kNotSet) return;
    for (size_t i = 0; i < window.sizes.size(); ++i) {
      // The last window may not start in the padding.
      sliding.after[i] = min(window.after[i] + window.strides[i] - 1, window.reach(i) - 1);
    }
  }

  Value reduce(Value x, Reduction reduction, const ir::Sliding& how) const {
    return checked(x.with(x.builder->window_reduce(x.id, reduction, evaluate(window.sizes), how)));
  }

  Window window;
  ir::Sliding sliding;
};

Results max_pool(Call& c) {
  c.accept("storage_order");  // It orders the indices, which are refused.
  Pool pool(c);
  return pool.reduce(c[0], Reduction::max, pool.sliding);
}

Results average_pool(Call& c) {
  Value x = c[0].wide();
  Pool pool(c);
  Value sums = pool.reduce(x, Reduction::sum, pool.sliding);
  // Each window's count is its sum over ones, which cover the padding if that counts.
  Shape area = x.dims(2, x.rank());
  ir::Sliding outside = pool.sliding;
  bool padding_counts = c.flag("count_include_pad");
  bool always_full = true;
  for (size_t i = 0; i < area.size(); ++i) {
    if (padding_counts) {
      Dim covered = min(pool.window.after[i], outside.after[i]);
      area[i] = area[i] + outside.before[i] + covered;
      outside.before[i] = 0;
      outside.after[i] = outside.after[i] - covered;
    }
    always_full = always_full && outside.before[i] == 0 && outside.after[i] == 0;
  }
  Value counts =
      always_full ? x.number(product(pool.window.sizes)).cast(x.dtype())
                  : pool.reduce(x.like(1).broadcast(Shape{1, 1} + area), Reduction::sum, outside);
  return (sums / counts).cast(c[0].dtype());
}

Results lp_pool(Call& c) {
  Pool pool(c);
  auto p = static_cast<double>(c.integer("p", 2));
  Value powers = map(Opcode::pow, {c[0].wide().map(Opcode::abs), p});
  Value sums = pool.reduce(powers, Reduction::sum, pool.sliding);
  return map(Opcode::pow, {sums, 1 / p}).cast(c[0].dtype());
}

constexpr Lowering kOperators[] = {
    {"AveragePool", average_pool}, {"Conv", conv},        {"ConvTranspose", conv_transpose},
    {"LpPool", lp_pool},           {"MaxPool", max_pool},
};

}  // namespace

std::span<const Lowering> window_operators() { return kOperators; }

}  // namespace tempra::onnx
