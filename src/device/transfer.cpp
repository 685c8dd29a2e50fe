#include "device/transfer.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "base/dtype.h"
#include "base/error.h"
#include "base/settings.h"
#include "device/registry.h"
#include "device/stream.h"

namespace tempra::device {
namespace {

/// Starting a copy on a device costs about as much as moving this many bytes.
constexpr int64_t kBytesForACopy = 32 << 10;

/// Its steps are in bytes.
struct Axis {
  int64_t count;
  int64_t to;
  int64_t from;
};

/// A copy as runs of bytes that are contiguous on both sides.
struct Walk {
  std::vector<Axis> axes;  // The outermost of the destination first.
  int64_t run;

  int64_t runs() const {
    int64_t count = 1;
    for (const Axis& axis : axes) count *= axis.count;
    return count;
  }

  /// The offsets of one side's first byte, and past its last.
  std::pair<int64_t, int64_t> extent(int64_t Axis::*step) const {
    std::pair<int64_t, int64_t> ends(0, run);
    for (const Axis& axis : axes)
      (axis.*step < 0 ? ends.first : ends.second) += axis.*step * (axis.count - 1);
    return ends;
  }

  void simplify() {
    std::erase_if(axes, [](const Axis& axis) { return axis.count == 1; });
    std::ranges::stable_sort(axes, std::greater(),
                             [](const Axis& axis) { return std::abs(axis.to); });
    for (; !axes.empty() && axes.back().to == run && axes.back().from == run; axes.pop_back())
      run *= axes.back().count;
  }

  template <typename Body>
  void each(const Body& body, size_t depth = 0, int64_t to = 0, int64_t from = 0) const {
    if (depth == axes.size()) return body(to, from);
    const Axis& axis = axes[depth];
    for (int64_t i = 0; i < axis.count; ++i)
      each(body, depth + 1, to + i * axis.to, from + i * axis.from);
  }
};

struct Side {
  Device* device;  // Null for the host.
  tempra_buffer start;

  tempra_buffer at(int64_t offset) const { return {start.handle, start.offset + offset}; }
  char* address(int64_t offset) const {
    return static_cast<char*>(start.handle) + static_cast<int64_t>(start.offset + offset);
  }
};

std::vector<int64_t> steps_of(const Tensor& tensor, std::span<const int64_t> strides) {
  const std::vector<int64_t>& shape = tensor.shape();
  if (!strides.empty() && strides.size() != shape.size()) {
    fail(ErrorCode::invalid_argument, "expected {} strides for the shape {}, found {}",
         shape.size(), shape_text(shape), strides.size());
  }
  std::vector<int64_t> steps(shape.size());
  auto element = static_cast<int64_t>(dtype_size(tensor.dtype()));
  for (int64_t i = std::ssize(shape), dense = 1; i-- > 0; dense *= shape[i]) {
    int64_t stride = shape[i] == 1 ? 0 : strides.empty() ? dense : strides[i];
    int64_t most = (int64_t{1} << 56) / element / shape[i];
    if (stride > most || stride < -most)
      fail(ErrorCode::invalid_argument, "the stride {} passes any memory", stride);
    steps[i] = stride * element;
  }
  return steps;
}

Side side_of(const Tensor& tensor, std::pair<int64_t, int64_t> extent) {
  if (tensor.data() == nullptr)
    fail(ErrorCode::invalid_argument, "expected a tensor with memory, found a null address");
  if (tensor.device().is_host()) return {nullptr, {tensor.data(), 0}};
  Device& device = find_device(tensor.device());
  if (device.has_addresses())
    return {&device, {tensor.data<char>() + extent.first, static_cast<uint64_t>(-extent.first)}};
  if (extent.first < 0)
    fail(ErrorCode::invalid_argument, "a stride leads out of a tensor on {}", device.id().id());
  return {&device, device.locate(Tensor::view(tensor.data(), DType::uint8, {extent.second},
                                              tensor.device()))};
}

/// False where two devices have no direct path.
bool copy_runs(const Side& to, const Side& from, const Walk& walk) {
  if (to.device == nullptr && from.device == nullptr) {
    walk.each(
        [&](int64_t a, int64_t b) { std::memmove(to.address(a), from.address(b), walk.run); });
    return true;
  }
  bool crosses =
      to.device != nullptr && from.device != nullptr && !to.device->is_one_with(*from.device);
  if (crosses &&
      (&to.device->api() != &from.device->api() || to.device->api().copy_peer == nullptr))
    return false;
  Stream stream(to.device != nullptr ? *to.device : *from.device, 1);
  try {
    walk.each([&](int64_t a, int64_t b) {
      if (to.device == nullptr) return stream.download(to.address(a), from.at(b), walk.run);
      if (from.device == nullptr) return stream.upload(to.at(a), from.address(b), walk.run);
      if (!crosses) return stream.copy(to.at(a), from.at(b), walk.run);
      to.device->check(to.device->api().copy_peer(stream.handle(), to.at(a), from.device->handle(),
                                                  from.at(b), walk.run));
    });
    stream.synchronize();
    return true;
  } catch (const Error& error) {
    stream.drain();
    if (!crosses || error.code() != ErrorCode::unsupported) throw;
    if (!config::is_on("cuda_peer_access")) return false;
    fail(ErrorCode::device, "cuda_peer_access is on, but {} has no peer access to {}: {}",
         to.device->id().id(), from.device->id().id(), error.what());
  }
}

/// Gathers the source on the host in the destination's order, which then takes the fewest copies.
void copy_through_host(const Tensor& array, const Side& to, Side from, Walk walk) {
  Tensor fetched;
  auto [first, end] = walk.extent(&Axis::from);
  if (from.device != nullptr && (end - first) / kBytesForACopy < walk.runs() && walk.runs() > 1) {
    fetched = Tensor(DType::uint8, {end - first});
    copy_runs({nullptr, {fetched.data(), 0}}, {from.device, from.at(first)}, {{}, end - first});
    from = {nullptr, {fetched.data(), static_cast<uint64_t>(-first)}};
  }
  if (to.device == nullptr) {
    copy_runs(to, from, walk);
    return;
  }
  Tensor ordered(array.dtype(), array.shape());
  Side middle{nullptr, {ordered.data(), 0}};
  Walk onward = walk;
  for (int64_t i = std::ssize(walk.axes), step = walk.run; i-- > 0; step *= walk.axes[i].count) {
    walk.axes[i].to = onward.axes[i].from = step;
  }
  copy_runs(middle, from, walk);
  onward.simplify();
  copy_runs(to, middle, onward);
}

}  // namespace

void transfer(const Tensor& to, const Tensor& from, std::span<const int64_t> to_strides,
              std::span<const int64_t> from_strides) {
  for (const Tensor* tensor : {&to, &from}) {
    if (tensor->kind() == Tensor::Kind::array && tensor->dtype() != DType::string) continue;
    fail(ErrorCode::invalid_argument, "expected arrays of numbers to copy between");
  }
  if (to.dtype() != from.dtype() || to.shape() != from.shape()) {
    fail(ErrorCode::invalid_argument, "cannot copy {}{} into {}{}", dtype_name(from.dtype()),
         shape_text(from.shape()), dtype_name(to.dtype()), shape_text(to.shape()));
  }
  if (from.size() == 0) return;
  Walk walk{{}, static_cast<int64_t>(dtype_size(to.dtype()))};
  std::vector<int64_t> to_steps = steps_of(to, to_strides);
  std::vector<int64_t> from_steps = steps_of(from, from_strides);
  for (size_t i = 0; i < to_steps.size(); ++i)
    walk.axes.push_back({to.shape()[i], to_steps[i], from_steps[i]});
  walk.simplify();
  if (std::ranges::count(walk.axes, 0, &Axis::to) > 0) {
    fail(ErrorCode::invalid_argument, "cannot copy into a tensor that has the stride 0");
  }
  auto written = walk.extent(&Axis::to);
  auto read = walk.extent(&Axis::from);
  Side target = side_of(to, written);
  Side source = side_of(from, read);
  if (to.device() == from.device() && target.address(written.first) < source.address(read.second) &&
      source.address(read.first) < target.address(written.second)) {
    Tensor apart(from.dtype(), from.shape());
    transfer(apart, from, {}, from_strides);
    return transfer(to, apart, to_strides);
  }
  bool scattered = walk.runs() > 8 && walk.run < kBytesForACopy;
  bool peers =
      target.device != nullptr && source.device != nullptr && config::is_on("cuda_peer_access");
  if ((scattered && !peers) || !copy_runs(target, source, walk))
    copy_through_host(to, target, source, walk);
}

Tensor copy_array(const Tensor& tensor, const tempra::Device& device,
                  std::span<const int64_t> strides) {
  Tensor result = device == tempra::Device{}
                      ? Tensor(tensor.dtype(), tensor.shape())
                      : find_device(device).make_tensor(tensor.dtype(), tensor.shape());
  transfer(result, tensor, {}, strides);
  return result;
}

}  // namespace tempra::device
