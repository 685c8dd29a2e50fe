#include "device/registry.h"

#include <algorithm>
#include <map>

#include "base/error.h"
#include "base/log.h"
#include "base/settings.h"
#include "device/plugin.h"

namespace tempra::device {
namespace {

namespace fs = std::filesystem;

Visibility read_visibility() {
  return {config::text("visible_devices"), config::text("virtual_devices"),
          config::text("device_count")};
}

class Registry {
 public:
  /// The plugins of one kind, or all, each of them loaded. Once loaded, a plugin never changes.
  std::vector<const Plugin*> plugins(std::string_view kind) {
    std::lock_guard lock(mutex_);
    scan();
    std::vector<const Plugin*> found;
    for (const auto& plugin : plugins_) {
      if (!kind.empty() && plugin->info.kind != kind) continue;
      for (const auto& other : plugins_) {
        if (plugin->tried || other->info.kind != plugin->info.kind || other->hardware.empty()) {
          continue;
        }
        plugin->tried = true;
        plugin->info.problem = fmt::format("{} is used in its place", quote(other->info.path));
      }
      plugin->load();
      found.push_back(plugin.get());
    }
    return found;
  }

  /// One that is not in use for its kind is loaded apart.
  const Plugin& plugin_at(const std::string& kind, const fs::path& path) {
    std::lock_guard lock(mutex_);
    for (auto* list : {&plugins_, &apart_}) {
      for (const auto& plugin : *list) {
        if (plugin->info.path == path && !plugin->hardware.empty()) return *plugin;
      }
    }
    apart_.push_back(std::make_unique<Plugin>(Plugin{{kind, path}}));
    apart_.back()->load();
    return *apart_.back();
  }

  std::vector<Device*> devices(const Plugin& plugin, const Visibility& visibility) {
    std::vector<Device*> found;
    if (plugin.hardware.empty()) return found;
    std::vector<Part> parts =
        arrange(plugin.info.kind, static_cast<int>(plugin.hardware.size()), visibility);
    std::map<int, uint64_t> shared;
    for (const Part& part : parts)
      shared[part.physical] += std::min<uint64_t>(part.share, INT64_MAX / parts.size());
    std::lock_guard lock(mutex_);
    for (const Part& part : parts) {
      Hardware& hardware = *plugin.hardware[part.physical];
      auto index = static_cast<int>(found.size());
      auto& device = devices_[{&hardware, index, part.share, shared[part.physical]}];
      if (!device)
        device = std::make_unique<Device>(hardware, index, part.share, shared[part.physical]);
      found.push_back(device.get());
    }
    return found;
  }

  std::vector<Device*> open_devices() {
    std::lock_guard lock(mutex_);
    std::vector<Device*> found;
    for (const auto& entry : devices_) {
      if (entry.second->is_open()) found.push_back(entry.second.get());
    }
    return found;
  }

 private:
  void scan() {
    std::string path = config::text("plugin_path");
    if (scanned_ == path) return;
    scanned_ = path;
    std::erase_if(plugins_, [](const auto& plugin) { return !plugin->tried; });
    for (size_t begin = 0, end = 0; begin < path.size(); begin = end + 1) {
      end = std::min(path.find(':', begin), path.size());
      if (end > begin) scan_folder(path.substr(begin, end - begin));
    }
    if (!own_folder().empty()) scan_folder(own_folder());
  }

  void scan_folder(const fs::path& folder) {
    std::error_code error;
    std::map<std::string, std::string> files;
    fs::path whole = fs::canonical(folder, error);
    if (!error) {
      for (fs::directory_iterator it(whole, error), end; !error && it != end; it.increment(error)) {
        std::string kind = kind_of_file(it->path().filename().string());
        if (!kind.empty()) files.emplace(kind, it->path());
      }
    }
    if (error) {
      log_line(Severity::warning, "cannot search {} for back ends: {}", quote(folder.string()),
               error.message());
    }
    for (const auto& file : files) {
      auto same = [&](const auto& plugin) { return plugin->info.path == file.second; };
      if (std::any_of(plugins_.begin(), plugins_.end(), same)) continue;
      plugins_.push_back(std::make_unique<Plugin>(Plugin{{file.first, file.second}}));
    }
  }

  std::mutex mutex_;
  std::optional<std::string> scanned_;
  std::vector<std::unique_ptr<Plugin>> plugins_;
  std::vector<std::unique_ptr<Plugin>> apart_;
  // The settings may arrange them anew until one is open. Those that drop out stay here, unused.
  std::map<std::tuple<const Hardware*, int, uint64_t, uint64_t>, std::unique_ptr<Device>> devices_;
};

/// Never destroyed: engines may outlive static destructors.
Registry& registry() {
  static auto* const registry = new Registry;
  return *registry;
}

std::string problems(std::string_view kind) {
  auto plugins = registry().plugins(kind);
  if (plugins.empty()) {
    return fmt::format("no {} lies in {} or on plugin_path",
                       file_of_kind(kind.empty() ? "*" : kind), quote(own_folder().string()));
  }
  return join(plugins, "; ", [](const Plugin* plugin) {
    if (plugin->hardware.empty())
      return fmt::format("{}: {}", quote(plugin->info.path), plugin->info.problem);
    std::vector<Device*> devices = registry().devices(*plugin, read_visibility());
    if (devices.empty()) return fmt::format("device_count hides {}", plugin->info.kind);
    return "the devices of that kind are " +
           join(devices, ", ", [](const Device* device) { return device->text(); });
  });
}

void add_libraries(const tempra_plugin& api, BackendInfo& info) {
  auto emit = [](void* user, const tempra_library* library) {
    auto text = [](const char* given) { return given != nullptr ? given : ""; };
    static_cast<BackendInfo*>(user)->libraries.push_back(
        {text(library->name), text(library->version), text(library->path), text(library->problem)});
  };
  if (api.list_libraries != nullptr) api.list_libraries(emit, &info);
}

}  // namespace

std::vector<BackendInfo> list_backends() {
  std::vector<BackendInfo> all;
  for (const Plugin* plugin : registry().plugins({})) {
    BackendInfo& info = all.emplace_back(plugin->info);
    add_libraries(plugin->api, info);
    if (info.problem.empty() && registry().devices(*plugin, read_visibility()).empty()) {
      info.problem = "device_count hides it";
    }
  }
  return all;
}

std::vector<Device*> list_devices(std::string_view kind) {
  Visibility visibility = read_visibility();
  std::vector<Device*> all;
  std::set<std::string> usable;
  for (const Plugin* plugin : registry().plugins(kind)) {
    if (!plugin->hardware.empty()) usable.insert(plugin->info.kind);
    for (Device* device : registry().devices(*plugin, visibility)) all.push_back(device);
  }
  for (const std::string& named : visibility.kinds()) {
    if (usable.contains(named) || (!kind.empty() && named != kind)) continue;
    try {
      arrange(named, 0, visibility);
    } catch (const Error& error) {
      fail(error.code(), "{}: {}", error.what(), problems(named));
    }
  }
  std::stable_sort(all.begin(), all.end(), [](const Device* a, const Device* b) {
    return a->info().rank > b->info().rank;
  });
  return all;
}

std::vector<Device*> open_devices() { return registry().open_devices(); }

std::vector<Device*> devices_of(const fs::path& plugin) {
  std::string kind = kind_of_file(plugin.filename().string());
  if (kind.empty()) {
    fail(ErrorCode::invalid_argument, "expected a plugin's file to be named {}, found {}",
         file_of_kind("KIND"), quote(plugin.filename().string()));
  }
  registry().plugins(kind);
  const Plugin& found = registry().plugin_at(
      kind, fs::weakly_canonical(fs::absolute(plugin).parent_path()) / plugin.filename());
  if (found.hardware.empty())
    fail(ErrorCode::device, "{}: {}", quote(found.info.path), found.info.problem);
  return registry().devices(found, {});
}

Device& find_device(const tempra::Device& id) {
  for (Device* device : list_devices(id.kind)) {
    if (device->id() == id) return *device;
  }
  fail(ErrorCode::device, "the device {} cannot be used: {}", id.id(), problems(id.kind));
}

Device& best_device() {
  auto all = list_devices();
  if (all.empty() || all[0]->info().rank < 0) {
    fail(ErrorCode::device, "no device can be the default; name one, or mend this: {}",
         problems({}));
  }
  auto current = std::ranges::find_if(all, [&](const Device* device) {
    return device->info().rank == all[0]->info().rank && device->present().current;
  });
  return current != all.end() ? **current : *all[0];
}

Device& host_device() {
  for (const Plugin* plugin : registry().plugins("cpu")) {
    if (!plugin->hardware.empty()) return *registry().devices(*plugin, {})[0];
  }
  fail(ErrorCode::device, "the CPU back end is needed, and cannot be used: {}", problems("cpu"));
}

}  // namespace tempra::device
