#include <algorithm>
#include <cmath>
#include <limits>
#include <type_traits>

#include "base/dtype.h"
#include "reference/operators.h"

namespace tempra::reference {
namespace {

using ir::Reduction;

template <typename T>
T combine(Reduction reduction, T a, T b) {
  using Wrapping = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;
  switch (reduction) {
    case Reduction::sum:
    case Reduction::mean: return Wrapping(a) + Wrapping(b);
    case Reduction::product: return Wrapping(a) * Wrapping(b);
    case Reduction::max: return a > b || std::isnan(a) ? a : b;
    case Reduction::min: return a < b || std::isnan(a) ? a : b;
    default: return b;
  }
}

/// The reduction of nothing.
template <typename T>
T identity(Reduction reduction, DType dtype) {
  if (reduction < Reduction::max) return reduction == Reduction::product ? 1 : 0;
  if (dtype == DType::boolean) return reduction == Reduction::min ? 1 : 0;
  Tensor limit(dtype, {});
  set_double(limit, 0, reduction == Reduction::max ? -INFINITY : INFINITY);  // It saturates.
  return load_range<T>(limit, 0, 1)[0];
}

template <typename T>
std::vector<T> load_all(const Tensor& tensor) {
  return load_range<T>(tensor, 0, tensor.size());
}

template <typename T>
void find_extremes(const Call& call) {
  const Ints& shape = call.inputs[0].shape();
  int64_t axis = call.node.ints("axes")[0];
  int64_t inner = count_between(shape, axis + 1, shape.size());
  bool largest = call.node.reduction() == Reduction::argmax;
  std::vector<T> row(shape[axis]);
  for (int64_t i = 0; i < call.result.size(); ++i) {
    load(call.inputs[0], i / inner * shape[axis] * inner + i % inner, inner, shape[axis],
         row.data());
    int64_t best = 0;
    for (int64_t j = 1; j < shape[axis] && !std::isnan(row[best]); ++j) {
      if (std::isnan(row[j]) || (largest ? row[j] > row[best] : row[j] < row[best])) best = j;
    }
    call.result.data<int64_t>()[i] = best;
  }
}

}  // namespace

void scatter(const Call& call) {
  const Ints& shape = call.result.shape();
  int64_t width = count_between(shape, 1, shape.size());
  Reduction reduction = call.node.reduction();
  with_wide(call.result.dtype(), [&]<typename T>(T) {
    std::vector<T> values = load_all<T>(call.inputs[0]);
    std::vector<T> updates = load_all<T>(call.inputs[2]);
    const T* update = updates.data();
    for (int64_t index : load_all<int64_t>(call.inputs[1])) {
      T* row = values.data() + wrap_index(index, shape[0]) * width;
      for (int64_t j = 0; j < width; ++j) row[j] = combine(reduction, row[j], *update++);
    }
    store(values.data(), call.result.size(), call.result, 0);
  });
}

void reduce(const Call& call) {
  const Tensor& x = call.inputs[0];
  Reduction reduction = call.node.reduction();
  with_wide(x.dtype(), [&]<typename T>(T) {
    if (reduction >= Reduction::argmax) return find_extremes<T>(call);
    constexpr int64_t kChunk = 512;
    T chunk[kChunk];
    std::vector<T> totals(call.result.size(), identity<T>(reduction, x.dtype()));
    std::vector<Ints> strides = {strides_of(x.shape()), strides_of(call.result.shape())};
    for_each_run(x.shape(), strides, kChunk, [&](const Run& run) {
      load(x, run.offsets[0], run.steps[0], run.length, chunk);
      for (int64_t i = 0; i < run.length; ++i) {
        T& total = totals[run.offsets[1] + i * run.steps[1]];
        total = combine(reduction, total, chunk[i]);
      }
    });
    int64_t count = x.size() / call.result.size();
    if (reduction == Reduction::mean && count != 0) {
      for (T& total : totals) total /= count;
    }
    store(totals.data(), call.result.size(), call.result, 0);
  });
}

Ints window_pixels(const Call& call, const Ints& window) {
  const Ints& from = call.inputs[0].shape();
  const Ints& to = call.result.shape();
  Ints strides = call.sizes("strides");
  Ints dilations = call.sizes("dilations");
  Ints before = call.sizes("before");
  Ints pixels;
  int64_t count = count_between(to, 2, to.size());
  for (int64_t place = 0, places = element_count(window); place < places; ++place) {
    for (int64_t pixel = 0; pixel < count; ++pixel) {
      int64_t offset = 0;
      int64_t stride = 1;
      int64_t place_rest = place;
      int64_t pixel_rest = pixel;
      bool inside = true;
      for (size_t i = window.size(); i-- > 0;) {
        int64_t at =
            pixel_rest % to[i + 2] * strides[i] + place_rest % window[i] * dilations[i] - before[i];
        inside = inside && at >= 0 && at < from[i + 2];
        offset += at * stride;
        stride *= from[i + 2];
        pixel_rest /= to[i + 2];
        place_rest /= window[i];
      }
      pixels.push_back(inside ? offset : -1);
    }
  }
  return pixels;
}

void window_reduce(const Call& call) {
  const Tensor& x = call.inputs[0];
  Ints pixels = window_pixels(call, call.sizes("window"));
  int64_t planes = count_between(x.shape(), 0, 2);
  int64_t from = x.size() / planes;
  int64_t to = call.result.size() / planes;
  Reduction reduction = call.node.reduction();
  with_wide(x.dtype(), [&]<typename T>(T) {
    for (int64_t plane = 0; plane < planes; ++plane) {
      std::vector<T> values = load_range<T>(x, plane * from, from);
      std::vector<T> totals(to, identity<T>(reduction, x.dtype()));
      for (size_t i = 0; i < pixels.size(); ++i) {
        if (pixels[i] >= 0) totals[i % to] = combine(reduction, totals[i % to], values[pixels[i]]);
      }
      store(totals.data(), to, call.result, plane * to);
    }
  });
}

void prefix_scan(const Call& call) {
  const Ints& shape = call.result.shape();
  int64_t axis = call.node.integer("axis");
  int64_t inner = count_between(shape, axis + 1, shape.size());
  Reduction reduction = call.node.reduction();
  with_wide(call.result.dtype(), [&]<typename T>(T) {
    std::vector<T> values = load_all<T>(call.inputs[0]);
    for (int64_t i = 0; i < call.result.size(); ++i) {
      if (i / inner % shape[axis] != 0) {
        values[i] = combine(reduction, values[i - inner], values[i]);
      }
    }
    store(values.data(), call.result.size(), call.result, 0);
  });
}

}  // namespace tempra::reference
