#include "tempra/tensor.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>

#include "base/dtype.h"
#include "base/error.h"
#include "base/tracking.h"

namespace tempra {
namespace {

/// Adds the tensor's record to what its owner keeps alive.
void track(tracking::Kind kind, const Tensor& tensor, std::shared_ptr<void>& owner) {
  if (!tracking::is_on(kind)) return;
  tracking::Life life(kind, tensor.byte_size(), [&] {
    return fmt::format("{}{} on {}", dtype_name(tensor.dtype()), shape_text(tensor.shape()),
                       tensor.device().id());
  });
  owner = std::make_shared<std::pair<std::shared_ptr<void>, tracking::Life>>(std::move(owner),
                                                                             std::move(life));
}

/// Filling small pages takes several times as long as copying to them does.
void advise_huge_pages(void* data, size_t size) {
  constexpr size_t kHugePage = size_t{2} << 20;
  if (std::align(kHugePage, kHugePage, data, size) != nullptr) {
    madvise(data, size / kHugePage * kHugePage, MADV_HUGEPAGE);  // Only a hint.
  }
}

}  // namespace

Device Device::parse(std::string_view text) {
  size_t colon = text.find(':');
  Device device{std::string(text.substr(0, colon)), 0};
  bool valid =
      !device.kind.empty() && std::all_of(device.kind.begin(), device.kind.end(), [](char c) {
        return (c >= 'a' && c <= 'z') || (c >= '0' && c <= '9') || c == '_';
      });
  if (valid && colon != std::string_view::npos) {
    const char* end = text.data() + text.size();
    auto parsed = std::from_chars(text.data() + colon + 1, end, device.index);
    valid = parsed.ec == std::errc() && parsed.ptr == end && device.index >= 0;
  }
  if (!valid) {
    fail(ErrorCode::invalid_argument, "expected a device such as cpu, cuda or cuda:1, found {}",
         quote(text));
  }
  return device;
}

std::string Device::id() const {
  return is_host() && index == 0 ? kind : fmt::format("{}:{}", kind, index);
}

Tensor::Tensor(DType dtype, std::vector<int64_t> shape)
    : dtype_(dtype), shape_(std::move(shape)), size_(element_count(shape_)) {
  if (dtype == DType::string) {
    auto strings = std::make_shared<std::vector<std::string>>(size_);
    data_ = strings->data();
    owner_ = std::move(strings);
    return;
  }
  constexpr size_t kAlignment = 64;
  data_ = std::aligned_alloc(kAlignment, (byte_size() / kAlignment + 1) * kAlignment);
  if (data_ == nullptr) {
    fail(ErrorCode::out_of_memory, "the host has no room for a {} tensor of shape {} ({} bytes)",
         dtype_name(dtype_), shape_text(shape_), byte_size());
  }
  advise_huge_pages(data_, byte_size());
  owner_ = std::shared_ptr<void>(data_, std::free);
  track(tracking::Kind::tensors, *this, owner_);
}

Tensor Tensor::view(void* data, DType dtype, std::vector<int64_t> shape, Device device,
                    std::shared_ptr<void> owner) {
  Tensor tensor;
  tensor.dtype_ = dtype;
  tensor.size_ = element_count(shape);
  tensor.shape_ = std::move(shape);
  tensor.device_ = std::move(device);
  tensor.data_ = data;
  tensor.owner_ = std::move(owner);
  track(tracking::Kind::views, tensor, tensor.owner_);
  return tensor;
}

Tensor Tensor::sequence(DType dtype, std::vector<Tensor> items) {
  for (const Tensor& item : items) {
    if (item.kind_ == Kind::array && item.dtype_ == dtype) continue;
    fail(ErrorCode::invalid_argument, "expected a sequence of {} arrays, but item {} is {}",
         dtype_name(dtype), &item - items.data(),
         item.kind_ == Kind::array ? dtype_name(item.dtype_) : "no array");
  }
  Tensor tensor;
  tensor.dtype_ = dtype;
  tensor.kind_ = Kind::sequence;
  tensor.owner_ = std::make_shared<std::vector<Tensor>>(std::move(items));
  return tensor;
}

Tensor Tensor::none() {
  Tensor tensor;
  tensor.kind_ = Kind::none;
  return tensor;
}

const std::vector<Tensor>& Tensor::items() const {
  static const std::vector<Tensor> no_items;
  bool has_items = kind_ == Kind::sequence && owner_ != nullptr;
  return has_items ? *static_cast<const std::vector<Tensor>*>(owner_.get()) : no_items;
}

}  // namespace tempra
