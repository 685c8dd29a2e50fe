#include "reference/elements.h"

#include <algorithm>
#include <limits>
#include <type_traits>

#include "base/dtype.h"

namespace tempra::reference {
namespace {

template <typename Use>
void with_pointer(const Tensor& tensor, Use use) {
  switch (tensor.dtype()) {
    case DType::float32: return use(tensor.data<float>());
    case DType::float64: return use(tensor.data<double>());
    case DType::int8: return use(tensor.data<int8_t>());
    case DType::int16: return use(tensor.data<int16_t>());
    case DType::int32: return use(tensor.data<int32_t>());
    case DType::int64: return use(tensor.data<int64_t>());
    case DType::uint16: return use(tensor.data<uint16_t>());
    case DType::uint32: return use(tensor.data<uint32_t>());
    case DType::uint64: return use(tensor.data<uint64_t>());
    default: return use(tensor.data<uint8_t>());
  }
}

template <typename To, typename From>
To convert(From value) {
  if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To>) {
    using Limits = std::numeric_limits<To>;
    if (value >= static_cast<From>(Limits::max())) return Limits::max();
    if (!(value > static_cast<From>(Limits::min()))) return value < 0 ? Limits::min() : 0;
  }
  return static_cast<To>(value);
}

}  // namespace

template <typename Wide>
void load(const Tensor& tensor, int64_t offset, int64_t stride, int64_t count, Wide* to) {
  auto read = [&](const auto* from, auto decode) {
    for (int64_t i = 0; i < count; ++i) to[i] = convert<Wide>(decode(from[offset + i * stride]));
  };
  if (tensor.dtype() == DType::float16) return read(tensor.data<uint16_t>(), from_float16);
  if (tensor.dtype() == DType::bfloat16) return read(tensor.data<uint16_t>(), from_bfloat16);
  with_pointer(tensor, [&](const auto* from) { read(from, [](auto x) { return x; }); });
}

template <typename Wide>
void store(const Wide* from, int64_t count, const Tensor& tensor, int64_t offset) {
  auto write = [=](auto* to, auto encode) {
    for (int64_t i = 0; i < count; ++i) to[offset + i] = encode(from[i]);
  };
  if (tensor.dtype() == DType::float16) {
    write(tensor.data<uint16_t>(), [](Wide x) { return to_float16(static_cast<float>(x)); });
  } else if (tensor.dtype() == DType::bfloat16) {
    write(tensor.data<uint16_t>(), [](Wide x) { return to_bfloat16(static_cast<float>(x)); });
  } else if (tensor.dtype() == DType::boolean) {
    write(tensor.data<uint8_t>(), [](Wide x) { return x != 0; });
  } else {
    with_pointer(tensor,
                 [&]<typename T>(T* to) { write(to, [](Wide x) { return convert<T>(x); }); });
  }
}

template void load(const Tensor&, int64_t, int64_t, int64_t, double*);
template void load(const Tensor&, int64_t, int64_t, int64_t, int64_t*);
template void load(const Tensor&, int64_t, int64_t, int64_t, uint64_t*);
template void store(const double*, int64_t, const Tensor&, int64_t);
template void store(const int64_t*, int64_t, const Tensor&, int64_t);
template void store(const uint64_t*, int64_t, const Tensor&, int64_t);

Ints strides_of(const Ints& from, size_t rank) {
  Ints strides(rank, 0);
  int64_t stride = 1;
  for (size_t i = from.size(); i-- > 0;) {
    if (from[i] != 1) strides[rank - from.size() + i] = stride;
    stride *= from[i];
  }
  return strides;
}

int64_t count_between(const Ints& shape, size_t first, size_t last) {
  int64_t count = 1;
  for (size_t i = first; i < last; ++i) count *= shape[i];
  return count;
}

Tensor reshaped(const Tensor& tensor, Ints shape) {
  return Tensor::view(tensor.data(), tensor.dtype(), std::move(shape), tensor.device(),
                      std::make_shared<Tensor>(tensor));
}

void for_each_run(const Ints& shape, const std::vector<Ints>& strides, int64_t longest,
                  const std::function<void(const Run&)>& visit) {
  if (element_count(shape) == 0) return;
  // The trailing axes that every tensor steps through evenly make one row.
  Run row;
  size_t outer = shape.size();
  for (; outer > 0; --outer) {
    if (shape[outer - 1] == 1) continue;
    bool even = true;
    for (size_t t = 0; t < strides.size(); ++t) {
      if (row.length == 1) row.steps[t] = strides[t][outer - 1];
      even = even && strides[t][outer - 1] == row.steps[t] * row.length;
    }
    if (!even) break;
    row.length *= shape[outer - 1];
  }
  // A transpose stays in the cache if the same columns of a few rows are done together.
  constexpr int64_t kRowsTogether = 32;
  std::vector<Run> rows;
  Ints index(outer, 0);
  for (int64_t left = count_between(shape, 0, outer); left-- > 0;) {
    rows.push_back(row);
    for (size_t axis = outer; axis-- > 0;) {
      int64_t move = ++index[axis] < shape[axis] ? 1 : 1 - shape[axis];
      for (size_t t = 0; t < strides.size(); ++t) row.offsets[t] += move * strides[t][axis];
      if (move == 1) break;
      index[axis] = 0;
    }
    if (left % kRowsTogether != 0) continue;
    for (int64_t first = 0; first < row.length; first += longest) {
      for (Run run : rows) {
        run.length = std::min(longest, row.length - first);
        for (size_t t = 0; t < strides.size(); ++t) run.offsets[t] += first * run.steps[t];
        visit(run);
      }
    }
    rows.clear();
  }
}

}  // namespace tempra::reference
