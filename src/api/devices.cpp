#include "tempra/devices.hpp"

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "base/settings.h"
#include "device/registry.h"
#include "device/stream.h"

namespace tempra {
namespace {

/// At most one of the two is on a device other than the host.
void transfer(const Tensor& to, const Tensor& from) {
  if (from.size() == 0) return;
  if (to.device().is_host() && from.device().is_host()) {
    std::memcpy(to.data(), from.data(), from.byte_size());
    return;
  }
  device::Device& device = device::find_device(to.device().is_host() ? from.device() : to.device());
  device::Stream stream(device, 1);
  if (to.device().is_host()) {
    stream.download(to.data(), device.locate(from), from.byte_size());
  } else if (from.device().is_host()) {
    stream.upload(device.locate(to), from.data(), from.byte_size());
  } else {
    stream.copy(device.locate(to), device.locate(from), from.byte_size());
  }
  stream.synchronize();
}

}  // namespace

std::vector<DeviceInfo> devices() {
  config::read_environment();
  std::vector<DeviceInfo> all;
  for (const device::Device* device : device::list_devices()) all.push_back(device->describe());
  return all;
}

std::vector<BackendInfo> backends() {
  config::read_environment();
  return device::list_backends();
}

Tensor copy_to(const Tensor& tensor, const Device& device) {
  if (tensor.size() > 0 && tensor.data() == nullptr) {
    fail(ErrorCode::invalid_argument, "expected a tensor with memory, found a null address");
  }
  if (tensor.kind() == Tensor::Kind::none) return tensor;
  if (tensor.kind() == Tensor::Kind::sequence) {
    std::vector<Tensor> items;
    for (const Tensor& item : tensor.items()) items.push_back(copy_to(item, device));
    return Tensor::sequence(tensor.dtype(), std::move(items));
  }
  if (tensor.dtype() == DType::string) {
    if (!device.is_host() || !tensor.device().is_host()) {
      fail(ErrorCode::invalid_argument, "strings lie on the host alone");
    }
    Tensor strings(DType::string, tensor.shape());
    std::copy_n(tensor.data<std::string>(), tensor.size(), strings.data<std::string>());
    return strings;
  }
  bool crosses = !device.is_host() && !tensor.device().is_host() && tensor.device() != device;
  Tensor result = device == Device{}
                      ? Tensor(tensor.dtype(), tensor.shape())
                      : device::find_device(device).make_tensor(tensor.dtype(), tensor.shape());
  transfer(result, crosses ? copy_to(tensor, {}) : tensor);
  return result;
}

std::vector<SettingInfo> settings() {
  config::read_environment();
  return config::list();
}

void set_setting(std::string_view name, std::string_view value) {
  config::set(name, value, [&] {
    if (!name.starts_with("memory_") && !name.ends_with("_bytes")) return;
    for (device::Device* device : device::open_devices()) {
      uint64_t limit = device->allocator().limit();
      uint64_t in_use = device->allocator().statistics().in_use;
      if (limit < in_use) {
        fail(ErrorCode::invalid_argument, "{} would limit {} to {}, but {} is in use", name,
             device->id().id(), device::bytes_text(limit), device::bytes_text(in_use));
      }
      device->allocator().trim();
    }
  });
}

}  // namespace tempra
