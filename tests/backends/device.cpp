#include "backends/device.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cctype>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <map>

#include "base/error.h"
#include "base/settings.h"

namespace tempra::test {
namespace {

constexpr size_t kGuard = 4096;
constexpr char kGuardByte = '\xff';

struct TemporaryFolder {
  TemporaryFolder() {
    if (mkdtemp(path.data()) == nullptr) fail(ErrorCode::io, "cannot create {}", path);
  }
  ~TemporaryFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path, ignored);
  }
  std::string path = std::filesystem::temp_directory_path() / "tempra-backends-XXXXXX";
};

const char* setting(const char* name) {
  std::string variable = "TEMPRA_";
  for (char c : std::string_view(name)) variable += static_cast<char>(std::toupper(c));
  if (const char* value = std::getenv(variable.c_str())) return value;
  static const TemporaryFolder cache;
  static const std::map<std::string, std::string> defaults = [] {
    std::map<std::string, std::string> all = {{"cache_dir", cache.path},
                                              {"max_threads", std::to_string(kThreads)}};
    for (const SettingInfo& each : config::list()) all.emplace(each.name, each.value);
    return all;
  }();
  auto found = defaults.find(name);
  return found == defaults.end() ? nullptr : found->second.c_str();
}

void log(int level, const char* message) {
  if (level <= 1) std::fprintf(stderr, "plugin: %s\n", message);
}

constexpr tempra_host kHost = {sizeof(tempra_host), log, setting};

size_t page_size() { return static_cast<size_t>(sysconf(_SC_PAGESIZE)); }

}  // namespace

Plugin find_plugin(const std::string& kind) {
  auto folder = std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path();
  auto path = folder / "lib" / ("libtempra-" + kind + ".so");
  if (!std::filesystem::exists(path)) return {.absent = path.string() + " was not built"};
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = library != nullptr ? dlsym(library, "tempra_plugin_entry") : nullptr;
  if (entry == nullptr) return {.broken = dlerror()};
  const tempra_plugin* api = reinterpret_cast<decltype(&tempra_plugin_entry)>(entry)(&kHost);
  if (api == nullptr || api->abi_version != TEMPRA_PLUGIN_ABI_VERSION || api->kind != kind) {
    return {.broken = path.string() + " is of another kind or ABI version"};
  }
  int32_t count = 0;
  if (api->device_count(&count) != 0) return {.absent = api->last_error()};
  if (count == 0) return {.absent = "the plugin has no device"};
  return {api};
}

void OpenDevice::check(int status) const {
  if (status != 0) throw Error(static_cast<ErrorCode>(status), api->last_error());
}

const OpenDevice& open_device(const tempra_plugin* api) {
  static std::map<const tempra_plugin*, OpenDevice> devices;
  if (!devices.contains(api)) {
    OpenDevice opened{api, nullptr, {sizeof(tempra_device_info)}};
    uint64_t memory_free = 0;
    opened.check(api->device_info(0, &opened.info));
    opened.check(api->open_device(0, &opened.device, &memory_free));
    devices[api] = opened;
  }
  return devices[api];
}

Stream::Stream(const OpenDevice& device)
    : device_(device), stream_(nullptr, device.api->destroy_stream) {
  tempra_stream* stream = nullptr;
  device.check(device.api->create_stream(device.device, nullptr, kThreads, &stream));
  stream_.reset(stream);
}

void Stream::wait() const {
  tempra_event* event = nullptr;
  device_.check(device_.api->record_event(get(), &event));
  Owned<tempra_event> owner(event, device_.api->destroy_event);
  device_.check(device_.api->wait_event(event, nullptr, nullptr));
}

void Stream::write(tempra_buffer to, std::string_view bytes) const {
  tempra_buffer from{const_cast<char*>(bytes.data()), 0};
  device_.check(device_.api->copy(get(), to, from, bytes.size(), TEMPRA_COPY_TO_DEVICE));
  wait();
}

std::string Stream::read(tempra_buffer from, size_t size) const {
  std::string bytes(size, 0);
  device_.check(device_.api->copy(get(), {bytes.data(), 0}, from, size, TEMPRA_COPY_TO_HOST));
  wait();
  return bytes;
}

GuardedBuffer::GuardedBuffer(const Stream& stream, std::string_view bytes, bool fenced)
    : stream_(stream), size_(bytes.size()), front_(kGuard), rear_(kGuard) {
  const OpenDevice& device = stream.device();
  if (fenced && (device.info.flags & TEMPRA_DEVICE_HOST_MEMORY) != 0) {
    size_t page = page_size();
    front_ = 2 * page - size_ % page;
    rear_ = 0;
    handle_ = mmap(nullptr, front_ + size_ + page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (handle_ == MAP_FAILED || mprotect(handle_, front_ + size_, PROT_READ | PROT_WRITE) != 0) {
      fail(ErrorCode::out_of_memory, "cannot map a buffer of {} bytes", size_);
    }
  } else {
    device.check(device.api->allocate(device.device, front_ + size_ + rear_, &handle_));
  }
  stream.write({handle_, 0},
               std::string(front_, kGuardByte).append(bytes).append(rear_, kGuardByte));
}

GuardedBuffer::~GuardedBuffer() {
  if (rear_ == 0) {
    munmap(handle_, front_ + size_ + page_size());
  } else {
    stream_.device().api->release(stream_.device().device, handle_);
  }
}

void GuardedBuffer::fill(char byte) const { stream_.write(get(), std::string(size_, byte)); }

std::string GuardedBuffer::read(std::string_view what) const {
  std::string all = stream_.read({handle_, 0}, front_ + size_ + rear_);
  if (all.compare(0, front_, std::string(front_, kGuardByte)) != 0) {
    fail(ErrorCode::internal, "it wrote before the start of {}", what);
  }
  if (all.compare(front_ + size_, rear_, std::string(rear_, kGuardByte)) != 0) {
    fail(ErrorCode::internal, "it wrote past the end of {}", what);
  }
  return all.substr(front_, size_);
}

}  // namespace tempra::test
