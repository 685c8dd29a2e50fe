#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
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
  int physical_index = 0;  ///< The driver's number for it, which the settings do not change.
  std::string uuid;
  std::string pci_id;
  std::string family;  ///< The architecture of the hardware-compatible plans that it runs, if any.
  std::optional<uint64_t> memory_free;  ///< Absent where only opening the device would tell.
  uint64_t alignment = 0;               ///< Of buffers.
  uint64_t pitch_alignment = 0;         ///< Of an image's rows; 0 if it has none.
  /// The settings that its driver holds, as read back from it. Empty until the device is open.
  std::map<std::string, uint64_t> limits;
};

/// A driver or library that a back end looks for.
struct LibraryInfo {
  std::string name;
  std::string version;
  std::string path;
  std::string problem;  ///< Why it cannot be used, and how to mend that; or empty.
};

/// A back end, and why it offers no device where it offers none.
struct BackendInfo {
  std::string kind;
  std::string path;
  std::string problem;  ///< Empty where the back end is usable.
  std::vector<LibraryInfo> libraries;
};

/// The usable devices, best first. Listing them opens none.
TEMPRA_API std::vector<DeviceInfo> devices();
/// It loads each library that a back end can use, to tell its version.
TEMPRA_API std::vector<BackendInfo> backends();

/// Between Tempra's numbers for devices and the driver's, which other libraries use. A device that
/// is hidden is an error, and one that is split gives its first part.
TEMPRA_API int physical_index(const Device& device);
TEMPRA_API Device logical_device(std::string_view kind, int physical_index);

/// A dense copy of `tensor` on `device`, complete on return. `strides` are the tensor's, as below.
TEMPRA_API Tensor copy_to(const Tensor& tensor, const Device& device,
                          std::span<const int64_t> strides = {});
/// Copies between arrays of one dtype and shape on any two devices, and waits. Strides are in
/// elements from `data()`, and may be negative, or in `from` 0. None stands for dense row-major.
TEMPRA_API void copy(const Tensor& to, const Tensor& from, std::span<const int64_t> to_strides = {},
                     std::span<const int64_t> from_strides = {});

struct PluginCheck {
  enum class Outcome { passed, skipped, failed };

  std::string name;
  Outcome outcome = Outcome::passed;
  std::string detail;
};

/// Tests a back end against plugin.h. `plugin` is the path of its library, or its kind.
TEMPRA_API std::vector<PluginCheck> check_plugin(const std::filesystem::path& plugin);

}  // namespace tempra
