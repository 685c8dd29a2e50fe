// Loads one back end.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "device/device.h"

namespace tempra::device {

struct Plugin {
  BackendInfo info;
  bool tried = false;
  /// With Tempra's own in the place of the optional functions that have a plain meaning.
  tempra_plugin api{};
  std::vector<std::unique_ptr<Hardware>> hardware = {};

  /// Once. A failure leaves it with no hardware, and the reason in `info`.
  void load();
};

/// The folder of this library.
const std::filesystem::path& own_folder();
/// "libtempra-cuda.so"
std::string file_of_kind(std::string_view kind);
/// Empty where it is no such name.
std::string kind_of_file(std::string_view name);

}  // namespace tempra::device
