#include "tempra/devices.hpp"

#include <algorithm>

#include "base/error.h"
#include "device/registry.h"
#include "device/transfer.h"
#include "engine.h"
#include "settings.h"

namespace tempra {

std::vector<DeviceInfo> devices() {
  api::refresh_settings();
  std::vector<DeviceInfo> all;
  for (const device::Device* device : device::list_devices()) all.push_back(device->describe());
  return all;
}

std::vector<BackendInfo> backends() {
  api::refresh_settings();
  return device::list_backends();
}

int physical_index(const Device& device) { return device::find_device(device).physical_index(); }

Device logical_device(std::string_view kind, int physical_index) {
  std::vector<device::Device*> all = device::list_devices(kind);
  if (all.empty()) device::find_device({std::string(kind), 0});  // It gives the reason.
  for (const device::Device* device : all) {
    if (device->id().kind == kind && device->physical_index() == physical_index)
      return device->id();
  }
  fail(ErrorCode::device, "the driver's {}:{} is not among the visible devices", kind,
       physical_index);
}

Tensor copy_to(const Tensor& tensor, const Device& device, std::span<const int64_t> strides) {
  if (!strides.empty())
    return api::guarded([&] { return device::copy_array(tensor, device, strides); });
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
  return api::guarded([&] { return device::copy_array(tensor, device); });
}

void copy(const Tensor& to, const Tensor& from, std::span<const int64_t> to_strides,
          std::span<const int64_t> from_strides) {
  api::guarded([&] { device::transfer(to, from, to_strides, from_strides); });
}

}  // namespace tempra
