// Finds back ends on the plugin_path setting and beside the library. Each is loaded when its kind
// is first asked for, and stays loaded.
#pragma once

#include <string_view>
#include <vector>

#include "device/device.h"

namespace tempra::device {

/// Loads every plugin.
std::vector<BackendInfo> list_backends();
/// The usable devices of one kind, or of all, best first.
std::vector<Device*> list_devices(std::string_view kind = {});
/// The devices that are open. It loads nothing.
std::vector<Device*> open_devices();

/// An error, with the reason, where the device cannot be used.
Device& find_device(const tempra::Device& id);
/// The device of the highest rank that is not negative.
Device& best_device();

}  // namespace tempra::device
