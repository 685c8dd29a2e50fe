// Finds back ends on the plugin_path setting and beside the library. Each is loaded when its kind
// is first asked for, and stays loaded.
#pragma once

#include <filesystem>
#include <string_view>
#include <vector>

#include "device/device.h"

namespace tempra::device {

/// Loads every plugin, and the libraries that each can use.
std::vector<BackendInfo> list_backends();
/// The visible devices of one kind, or of all, best first.
std::vector<Device*> list_devices(std::string_view kind = {});
/// The devices that are open. It loads nothing.
std::vector<Device*> open_devices();
/// All devices of the plugin in this file, whether or not it is on the path or they are visible.
std::vector<Device*> devices_of(const std::filesystem::path& plugin);

/// An error, with the reason, where the device cannot be used.
Device& find_device(const tempra::Device& id);
/// The device of the highest rank that is not negative; of equals, the caller's current one.
Device& best_device();
/// The CPU, even where it is hidden.
Device& host_device();

}  // namespace tempra::device
