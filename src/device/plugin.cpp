#include "device/plugin.h"

#include <dlfcn.h>

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstring>

#include "base/error.h"
#include "base/log.h"
#include "base/settings.h"
#include "device/outline.h"

namespace tempra::device {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;

constexpr std::string_view kPrefix = "libtempra-";
constexpr std::string_view kSuffix = ".so";
/// It lies among the back ends, and is none.
constexpr std::string_view kRuntimeLibrary = "libtempra-runtime.so";

const tempra_host kHost = {sizeof(tempra_host),
                           [](int level, const char* message) {
                             log_text(static_cast<Severity>(std::clamp(level, 0, 3)), message);
                           },
                           [](const char* name) -> const char* {
                             thread_local std::optional<std::string> value;
                             value = config::find(name);
                             return value ? value->c_str() : nullptr;
                           },
                           read_region};

/// Found as the library loads, since its path may be relative to a folder that is later left.
const fs::path kOwnFolder = [] {
  Dl_info self{};
  std::error_code ignored;
  if (dladdr(&kHost, &self) == 0 || self.dli_fname == nullptr) return fs::path();
  return fs::canonical(self.dli_fname, ignored).parent_path();
}();

void check_table(const tempra_plugin& api, const std::string& kind) {
  auto all = [](auto... functions) { return ((functions != nullptr) && ...); };
  auto together = [&](auto... functions) {
    return all(functions...) || ((functions == nullptr) && ...);
  };
  if (!all(api.kind, api.last_error, api.device_count, api.device_info, api.open_device,
           api.allocate, api.release, api.copy, api.list_tactics, api.load, api.unload, api.prepare,
           api.unprepare, api.launch) ||
      !together(api.create_stream, api.destroy_stream, api.record_event, api.wait_event,
                api.follow_event, api.destroy_event) ||
      !together(api.packing, api.pack) ||
      !together(api.allocate_pinned, api.release_pinned, api.is_pinned) ||
      !together(api.begin_capture, api.select_lane, api.end_capture, api.launch_graph,
                api.destroy_graph)) {
    fail(ErrorCode::device, "its table lacks functions that the ABI requires");
  }
  if (api.kind != kind) {
    fail(ErrorCode::device, "its kind is {}, so its file must be named {}", quote(api.kind),
         file_of_kind(api.kind));
  }
  tempra::Device::parse(kind);  // It must be a name that people can ask for.
}

/// An event is the time at which it was recorded.
void add_synchronous_streams(tempra_plugin& api) {
  static constexpr auto time = [](tempra_event* event) {
    return reinterpret_cast<Clock::time_point*>(event);
  };
  api.create_stream = [](tempra_device* device, void* const*, int32_t, tempra_stream** stream) {
    *stream = reinterpret_cast<tempra_stream*>(device);
    return 0;
  };
  api.destroy_stream = [](tempra_stream*) {};
  api.record_event = [](tempra_stream*, tempra_event** event) {
    if (*event == nullptr) *event = reinterpret_cast<tempra_event*>(new Clock::time_point);
    *time(*event) = Clock::now();
    return 0;
  };
  api.wait_event = [](tempra_event* event, tempra_event* since, double* microseconds) {
    if (since != nullptr)
      *microseconds =
          std::chrono::duration<double, std::micro>(*time(event) - *time(since)).count();
    return 0;
  };
  api.follow_event = [](tempra_stream*, tempra_event*) { return 0; };
  api.destroy_event = [](tempra_event* event) { delete time(event); };
}

void add_defaults(tempra_plugin& api) {
  if (api.create_stream == nullptr) add_synchronous_streams(api);
  if (api.take_fault == nullptr) api.take_fault = [](tempra_stream*) { return uint32_t{0}; };
  if (api.compile == nullptr) api.compile = [](auto...) { return 0; };
  if (api.packing == nullptr) api.packing = [](auto...) { return 0; };
  if (api.overwritable == nullptr) api.overwritable = [](auto...) { return -1; };
}

tempra_plugin read_table(const BackendInfo& info) {
  void* library = dlopen(info.path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) fail(ErrorCode::device, "it cannot be loaded: {}", dlerror());
  auto* entry =
      reinterpret_cast<decltype(&tempra_plugin_entry)>(dlsym(library, "tempra_plugin_entry"));
  if (entry == nullptr) fail(ErrorCode::device, "it does not export tempra_plugin_entry");
  const tempra_plugin* given = entry(&kHost);
  if (given == nullptr) fail(ErrorCode::device, "its entry point gave no table");
  if (given->abi_version != TEMPRA_PLUGIN_ABI_VERSION) {
    fail(ErrorCode::device,
         "it has ABI version {}, and this release takes version {}; build it against this release",
         given->abi_version, TEMPRA_PLUGIN_ABI_VERSION);
  }
  tempra_plugin api{};
  std::memcpy(&api, given, std::min(given->struct_size, sizeof api));
  check_table(api, info.kind);
  return api;
}

}  // namespace

const fs::path& own_folder() { return kOwnFolder; }

std::string file_of_kind(std::string_view kind) {
  return fmt::format("{}{}{}", kPrefix, kind, kSuffix);
}

std::string kind_of_file(std::string_view name) {
  if (name == kRuntimeLibrary) return "";
  if (!name.starts_with(kPrefix) || !name.ends_with(kSuffix)) return "";
  return std::string(name.substr(kPrefix.size(), name.size() - kPrefix.size() - kSuffix.size()));
}

void Plugin::load() {
  if (std::exchange(tried, true)) return;
  try {
    api = read_table(info);
    bool has_streams = api.create_stream != nullptr;
    add_defaults(api);
    int32_t count = 0;
    if (api.device_count(&count) != 0) fail(ErrorCode::device, "{}", last_error(api));
    if (count <= 0) fail(ErrorCode::device, "it has no devices");
    for (int i = 0; i < count; ++i) {
      hardware.push_back(std::make_unique<Hardware>(api, i));
      if (has_streams || (hardware[i]->info.flags & TEMPRA_DEVICE_SYNCHRONOUS) != 0) continue;
      fail(ErrorCode::device, "it has no streams, so its devices must be synchronous");
    }
  } catch (const Error& error) {
    hardware.clear();
    info.problem = error.what();
  }
}

}  // namespace tempra::device
