#include <cstring>

#include "base/dtype.h"
#include "base/error.h"
#include "reference/operators.h"

namespace tempra::reference {
namespace {

/// Elements of a tensor, addressed as offset + sum(index * strides).
struct Strided {
  const Tensor& tensor;
  Ints strides = strides_of(tensor.shape());
  int64_t offset = 0;
};

template <typename T>
void copy_as(const Ints& shape, const Strided& from, const Strided& to) {
  constexpr int64_t kLongest = 128;
  for_each_run(shape, {from.strides, to.strides}, kLongest, [&](Run run) {
    const T* source = from.tensor.data<T>() + from.offset + run.offsets[0];
    T* target = to.tensor.data<T>() + to.offset + run.offsets[1];
    for (int64_t i = 0; i < run.length; ++i) target[i * run.steps[1]] = source[i * run.steps[0]];
  });
}

void copy(const Ints& shape, const Strided& from, const Strided& to) {
  switch (dtype_size(to.tensor.dtype())) {
    case 1: return copy_as<uint8_t>(shape, from, to);
    case 2: return copy_as<uint16_t>(shape, from, to);
    case 4: return copy_as<uint32_t>(shape, from, to);
    default: return copy_as<uint64_t>(shape, from, to);
  }
}

void fill_result(const Call& call, const Strided& from) {
  copy(call.result.shape(), from, {call.result});
}

}  // namespace

void iota(const Call& call) {
  const Ints& shape = call.result.shape();
  int64_t axis = call.node.integer("axis");
  int64_t inner = count_between(shape, axis + 1, shape.size());
  for (int64_t i = 0; i < call.result.size(); ++i) {
    call.result.data<int64_t>()[i] = i / inner % shape[axis];
  }
}

void transpose(const Call& call) {
  Ints dense = strides_of(call.inputs[0].shape());
  Ints strides;
  for (int64_t axis : call.node.ints("perm")) strides.push_back(dense[axis]);
  fill_result(call, {call.inputs[0], strides});
}

void broadcast(const Call& call) {
  const Ints& from = call.inputs[0].shape();
  const Ints& to = call.result.shape();
  for (size_t i = 0; i < from.size(); ++i) {
    if (from[i] != 1 && from[i] != to[to.size() - from.size() + i]) {
      fail(ErrorCode::invalid_argument, "shape {} does not broadcast to {}", shape_text(from),
           shape_text(to));
    }
  }
  fill_result(call, {call.inputs[0], strides_of(from, to.size())});
}

void slice(const Call& call) {
  const Ints& whole = call.inputs[0].shape();
  Ints starts = call.sizes("starts");
  Ints steps = call.sizes("steps");
  Strided from{call.inputs[0]};
  for (size_t i = 0; i < whole.size(); ++i) {
    for (int64_t end : {starts[i], starts[i] + (call.result.shape()[i] - 1) * steps[i]}) {
      if (end < 0 || end >= whole[i]) {
        fail(ErrorCode::invalid_argument, "a slice reaches index {} of axis {} in shape {}", end, i,
             shape_text(whole));
      }
    }
    from.offset += starts[i] * from.strides[i];
    from.strides[i] *= steps[i];
  }
  fill_result(call, from);
}

void pad(const Call& call) {
  Ints before = call.sizes("before");
  Ints after = call.sizes("after");
  Strided inside{call.result};
  for (size_t i = 0; i < before.size(); ++i) {
    if (before[i] < 0 || after[i] < 0) fail(ErrorCode::invalid_argument, "a padding is negative");
    inside.offset += before[i] * inside.strides[i];
  }
  fill_result(call, {call.inputs[1], Ints(before.size(), 0)});
  copy(call.inputs[0].shape(), {call.inputs[0]}, inside);
}

void concat(const Call& call) {
  int64_t axis = call.node.integer("axis");
  Strided to{call.result};
  for (const Tensor& part : call.inputs) {
    copy(part.shape(), {part}, to);
    to.offset += part.shape()[axis] * to.strides[axis];
  }
}

void gather(const Call& call) {
  const Tensor& x = call.inputs[0];
  int64_t axis = call.node.integer("axis");
  int64_t size = x.shape()[axis];
  size_t bytes = count_between(x.shape(), axis + 1, x.shape().size()) * dtype_size(x.dtype());
  Ints indices = load_range<int64_t>(call.inputs[1], 0, call.inputs[1].size());
  char* to = call.result.data<char>();
  for (int64_t outer = 0; outer < count_between(x.shape(), 0, axis); ++outer) {
    for (int64_t index : indices) {
      std::memcpy(to, x.data<char>() + (outer * size + wrap_index(index, size)) * bytes, bytes);
      to += bytes;
    }
  }
}

}  // namespace tempra::reference
