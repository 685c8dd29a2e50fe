#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "tempra/export.h"
#include "tempra/tensor.hpp"

namespace tempra {

struct DeviceInfo {
  Device device;
  std::string name;
  std::string vendor;
  std::string architecture;  ///< Plans move between devices of one kind and architecture.
  int compute_units = 0;
  uint64_t memory_total = 0;
  uint64_t memory_limit = 0;  ///< What all engines on the device may hold together.
  int numa_node = 0;
  std::map<std::string, std::string> libraries;  ///< Versions by library name.
};

/// A back end, and why it offers no device where it offers none.
struct BackendInfo {
  std::string kind;
  std::string path;
  std::string problem;  ///< Empty where the back end is usable.
};

/// The usable devices, best first. Listing them opens none.
TEMPRA_API std::vector<DeviceInfo> devices();
TEMPRA_API std::vector<BackendInfo> backends();

/// A copy of `tensor` on `device`, complete on return.
TEMPRA_API Tensor copy_to(const Tensor& tensor, const Device& device);

}  // namespace tempra
