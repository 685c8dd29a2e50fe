#include "device/registry.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <map>

#include "base/error.h"
#include "base/log.h"
#include "base/settings.h"

namespace tempra::device {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPrefix = "libtempra-";
constexpr std::string_view kSuffix = ".so";

const tempra_host kHost = {sizeof(tempra_host),
                           [](int level, const char* message) {
                             log_text(static_cast<Severity>(std::clamp(level, 0, 3)), message);
                           },
                           [](const char* name) -> const char* {
                             thread_local std::optional<std::string> value;
                             value = config::find(name);
                             return value ? value->c_str() : nullptr;
                           }};

/// Found as the library loads, since its path may be relative to a folder that is later left.
const fs::path kOwnFolder = [] {
  Dl_info self{};
  std::error_code ignored;
  if (dladdr(&kHost, &self) == 0 || self.dli_fname == nullptr) return fs::path();
  return fs::canonical(self.dli_fname, ignored).parent_path();
}();

struct Plugin {
  BackendInfo info;
  bool tried = false;
  std::vector<std::unique_ptr<Device>> devices;
};

void check_table(const tempra_plugin* api, const std::string& kind) {
  if (api == nullptr) fail(ErrorCode::device, "its entry point gave no table");
  if (api->abi_version != TEMPRA_PLUGIN_ABI_VERSION) {
    fail(ErrorCode::device, "it has ABI version {}, and this release takes version {}",
         api->abi_version, TEMPRA_PLUGIN_ABI_VERSION);
  }
  auto all = [](auto... functions) { return ((functions != nullptr) && ...); };
  if (api->struct_size < sizeof *api ||
      !all(api->kind, api->last_error, api->device_count, api->device_info, api->open_device,
           api->allocate, api->release, api->copy, api->create_stream, api->destroy_stream,
           api->take_fault, api->record_event, api->wait_event, api->follow_event,
           api->destroy_event, api->list_tactics, api->compile, api->load, api->unload, api->pack,
           api->packing, api->overwritable, api->prepare, api->unprepare, api->launch) ||
      (api->allocate_pinned != nullptr && !all(api->release_pinned, api->is_pinned)) ||
      (api->begin_capture != nullptr &&
       !all(api->select_lane, api->end_capture, api->launch_graph, api->destroy_graph))) {
    fail(ErrorCode::device, "its table lacks functions that the ABI requires");
  }
  if (api->kind != kind) {
    fail(ErrorCode::device, "its kind is {}, so its file must be named {}{}{}", quote(api->kind),
         kPrefix, api->kind, kSuffix);
  }
}

void load(Plugin& plugin) {
  if (std::exchange(plugin.tried, true)) return;
  try {
    void* library = dlopen(plugin.info.path.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (library == nullptr) fail(ErrorCode::device, "it cannot be loaded: {}", dlerror());
    auto* entry =
        reinterpret_cast<decltype(&tempra_plugin_entry)>(dlsym(library, "tempra_plugin_entry"));
    if (entry == nullptr) fail(ErrorCode::device, "it does not export tempra_plugin_entry");
    const tempra_plugin* api = entry(&kHost);
    check_table(api, plugin.info.kind);
    int32_t count = 0;
    if (api->device_count(&count) != 0) fail(ErrorCode::device, "{}", api->last_error());
    if (count <= 0) fail(ErrorCode::device, "it has no devices");
    for (int i = 0; i < count; ++i) plugin.devices.push_back(std::make_unique<Device>(*api, i));
  } catch (const Error& error) {
    plugin.devices.clear();
    plugin.info.problem = error.what();
  }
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
        if (plugin->tried || other->info.kind != plugin->info.kind || other->devices.empty()) {
          continue;
        }
        plugin->tried = true;
        plugin->info.problem = fmt::format("{} is used in its place", quote(other->info.path));
      }
      load(*plugin);
      found.push_back(plugin.get());
    }
    return found;
  }

  std::vector<Device*> open_devices() {
    std::lock_guard lock(mutex_);
    std::vector<Device*> found;
    for (const auto& plugin : plugins_) {
      for (const auto& device : plugin->devices) {
        if (device->is_open()) found.push_back(device.get());
      }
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
    if (!kOwnFolder.empty()) scan_folder(kOwnFolder);
  }

  void scan_folder(const fs::path& folder) {
    std::error_code error;
    std::map<std::string, std::string> files;
    fs::path whole = fs::canonical(folder, error);
    if (!error) {
      for (fs::directory_iterator it(whole, error), end; !error && it != end; it.increment(error)) {
        std::string name = it->path().filename();
        if (!name.starts_with(kPrefix) || !name.ends_with(kSuffix)) continue;
        name.resize(name.size() - kSuffix.size());
        files.emplace(name.substr(kPrefix.size()), it->path());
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
};

/// Never destroyed: engines may outlive static destructors.
Registry& registry() {
  static auto* const registry = new Registry;
  return *registry;
}

std::string problems(std::string_view kind) {
  auto plugins = registry().plugins(kind);
  if (plugins.empty()) {
    return fmt::format("no {}{}{} lies in {} or on plugin_path", kPrefix, kind.empty() ? "*" : kind,
                       kSuffix, quote(kOwnFolder.string()));
  }
  return join(plugins, "; ", [](const Plugin* plugin) {
    if (!plugin->devices.empty()) {
      return "the devices of that kind are " +
             join(plugin->devices, ", ", [](const auto& device) { return device->text(); });
    }
    return fmt::format("{}: {}", quote(plugin->info.path), plugin->info.problem);
  });
}

}  // namespace

std::vector<BackendInfo> list_backends() {
  std::vector<BackendInfo> all;
  for (const Plugin* plugin : registry().plugins({})) all.push_back(plugin->info);
  return all;
}

std::vector<Device*> list_devices(std::string_view kind) {
  std::vector<Device*> all;
  for (const Plugin* plugin : registry().plugins(kind)) {
    for (const auto& device : plugin->devices) all.push_back(device.get());
  }
  std::stable_sort(all.begin(), all.end(), [](const Device* a, const Device* b) {
    return a->info().rank > b->info().rank;
  });
  return all;
}

std::vector<Device*> open_devices() { return registry().open_devices(); }

Device& find_device(const tempra::Device& id) {
  for (Device* device : list_devices(id.kind)) {
    if (device->id() == id) return *device;
  }
  fail(ErrorCode::device, "the device {} cannot be used: {}", id.id(), problems(id.kind));
}

Device& best_device() {
  auto all = list_devices();
  if (!all.empty() && all[0]->info().rank >= 0) return *all[0];
  fail(ErrorCode::device, "no device can be the default; name one, or mend this: {}", problems({}));
}

}  // namespace tempra::device
