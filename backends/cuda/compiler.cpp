#include "cuda/compiler.h"

#include <dlfcn.h>
#include <nvrtc.h>
#include <unistd.h>
#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <filesystem>
#include <future>
#include <mutex>
#include <vector>

#include "base/error.h"
#include "base/file.h"
#include "cuda/library.h"
#include "sdk/backend.h"

namespace tempra::cuda {
namespace {

namespace fs = std::filesystem;

struct Nvrtc : Library {
  explicit Nvrtc(bool apart = false)
      : Library("libnvrtc.so.13", "install the CUDA 13 toolkit or NVIDIA's nvidia-cuda-nvrtc wheel",
                apart) {}

  TEMPRA_IMPORT(nvrtcVersion)
  TEMPRA_IMPORT(nvrtcGetErrorString)
  TEMPRA_IMPORT(nvrtcCreateProgram)
  TEMPRA_IMPORT(nvrtcDestroyProgram)
  TEMPRA_IMPORT(nvrtcCompileProgram)
  TEMPRA_IMPORT(nvrtcGetProgramLogSize)
  TEMPRA_IMPORT(nvrtcGetProgramLog)
  TEMPRA_IMPORT(nvrtcGetCUBINSize)
  TEMPRA_IMPORT(nvrtcGetCUBIN)
  TEMPRA_IMPORT(nvrtcGetPTXSize)
  TEMPRA_IMPORT(nvrtcGetPTX)

  void check(nvrtcResult result) const {
    if (result != NVRTC_SUCCESS) fail(ErrorCode::device, "NVRTC: {}", nvrtcGetErrorString(result));
  }

  Version version() const {
    Version number;
    check(nvrtcVersion(&number.major, &number.minor));
    return number;
  }

  std::string compile(const std::string& source, const std::string& target, bool ptx) const {
    nvrtcProgram program = nullptr;
    check(nvrtcCreateProgram(&program, source.c_str(), "kernel.cu", 0, nullptr, nullptr));
    auto destroy = [this](nvrtcProgram* dying) { nvrtcDestroyProgram(dying); };
    std::unique_ptr<nvrtcProgram, decltype(destroy)> owner(&program, destroy);
    std::array options = {target.c_str(), "--std=c++17", "--minimal", "--no-cache", "-w"};
    size_t size = 0;
    if (nvrtcCompileProgram(program, options.size(), options.data()) != NVRTC_SUCCESS) {
      check(nvrtcGetProgramLogSize(program, &size));
      std::string log(size, '\0');
      check(nvrtcGetProgramLog(program, log.data()));
      fail(ErrorCode::internal, "NVRTC cannot compile a kernel: {}", log.substr(0, log.find('\0')));
    }
    check((ptx ? nvrtcGetPTXSize : nvrtcGetCUBINSize)(program, &size));
    std::string code(size, '\0');
    check((ptx ? nvrtcGetPTX : nvrtcGetCUBIN)(program, code.data()));
    return code;
  }
};

const Nvrtc& shared_nvrtc() {
  static const Nvrtc* const nvrtc = new Nvrtc(false);
  return *nvrtc;
}

/// NVRTC keeps some of a program's options for all later ones, and cuDNN gives it such options.
const Nvrtc& own_nvrtc() {
  static const Nvrtc* const own = [] {
    // The copy lies in no folder, so it could not find its companion beside it.
    auto [major, minor, patch] = shared_nvrtc().version();
    auto builtins = fmt::format("libnvrtc-builtins.so.{}.{}", major, minor);
    dlopen(fs::path(shared_nvrtc().path()).replace_filename(builtins).c_str(),
           RTLD_LAZY | RTLD_LOCAL);
    return new Nvrtc(true);
  }();
  return *own;
}

/// Compiled kernels on disk, each after the digest of its bytes. The least recently used go first.
class DiskCache {
 public:
  DiskCache()
      : folder_(fs::path(sdk::setting("cache_dir")) / "cuda"),
        limit_(std::stoull(sdk::setting("kernel_cache_limit"))) {}

  bool is_empty() const {
    std::error_code error;
    return limit_ == 0 || fs::is_empty(folder_, error) || error;
  }

  std::optional<std::string> find(const std::string& key) const {
    std::error_code error;
    if (limit_ == 0 || !fs::is_regular_file(folder_ / key, error)) return std::nullopt;
    try {
      auto file = MappedFile::open(folder_ / key);
      std::string_view bytes = file->bytes();
      std::string_view code = bytes.substr(std::min(bytes.size(), key.size()));
      if (!bytes.starts_with(digest(code))) return std::nullopt;
      fs::last_write_time(folder_ / key, fs::file_time_type::clock::now(), error);
      return std::string(code);
    } catch (const Error&) {
      return std::nullopt;  // Another process has trimmed it away.
    }
  }

  void store(const std::string& key, const std::string& code) const {
    try {
      if (limit_ == 0) fail(ErrorCode::io, "kernel_cache_limit is 0");
      write_scratch_file(folder_ / key, digest(code) + code);
    } catch (const Error& error) {
      static std::once_flag warned;
      std::call_once(warned, [&] {
        sdk::log(
            sdk::LogLevel::warning,
            fmt::format("compiled kernels are not cached, so builds are slower: {}", error.what()));
      });
      return;
    }
    // Listing the folder is slow, so it is done at the first store and then once in a while.
    static std::atomic<uint64_t> written = 0;
    uint64_t period = limit_ / 16 + 1;
    uint64_t before = written.fetch_add(code.size());
    if (before == 0 || before / period != (before + code.size()) / period) trim();
  }

 private:
  void trim() const {
    std::error_code error;
    std::vector<std::tuple<fs::file_time_type, uint64_t, fs::path>> files;
    for (fs::directory_iterator it(folder_, error); it != fs::directory_iterator();
         it.increment(error)) {
      uint64_t size = it->file_size(error);
      if (!error && it->path().filename().string().size() == digest("").size()) {
        files.emplace_back(it->last_write_time(error), size, it->path());
      }
    }
    std::sort(files.rbegin(), files.rend());
    uint64_t kept = 0;
    for (const auto& [time, size, path] : files) {
      kept += size;
      if (kept > limit_) fs::remove(path, error);
    }
  }

  fs::path folder_;
  uint64_t limit_;
};

}  // namespace

std::string digest(std::string_view bytes) {
  XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

void expect_kernels() {
  // A failure here comes again, and is reported, when a kernel is compiled.
  static const std::future<void> loading = DiskCache().is_empty()
                                               ? std::async(std::launch::async, [] { own_nvrtc(); })
                                               : std::future<void>();
}

void check_driver_cache() {
  static std::once_flag checked;
  std::call_once(checked, [] {
    auto variable = [](const char* name) {
      return std::string(std::getenv(name) != nullptr ? std::getenv(name) : "");
    };
    fs::path folder = variable("CUDA_CACHE_PATH");
    if (folder.empty()) folder = variable("HOME") + "/.nv/ComputeCache";
    fs::path existing = fs::absolute(folder);
    for (std::error_code error; !fs::exists(existing, error) && existing.has_relative_path();)
      existing = existing.parent_path();
    bool off = variable("CUDA_CACHE_DISABLE") == "1";
    if (!off && access((existing / "").c_str(), W_OK) == 0) return;
    sdk::log(
        sdk::LogLevel::warning,
        fmt::format(
            "the driver's JIT cache {}, so a hardware-compatible engine is compiled at each load",
            off ? "is off (CUDA_CACHE_DISABLE)"
                : "cannot be written in " + quote(folder.string())));
  });
}

sdk::LibraryDescription describe_nvrtc() { return describe_library<Nvrtc>("NVRTC"); }

std::string compile_kernel(const std::string& source, int capability, bool portable) {
  auto [major, minor, patch] = shared_nvrtc().version();
  // Hopper's own instructions need the "a" target, whose code runs on 9.0 alone.
  std::string target = fmt::format("--gpu-architecture={}_{}{}", portable ? "compute" : "sm",
                                   capability, capability == 90 ? "a" : "");
  std::string key = digest(fmt::format("{}.{} {} {}", major, minor, target, source));
  sdk::dump(key + ".cu", source);
  // Tactics share kernels, such as an epilogue. One thread compiles it, and the rest find it
  // cached.
  static std::array<std::mutex, 1024> turns;
  std::lock_guard turn(turns[std::hash<std::string>()(key) % turns.size()]);
  DiskCache cache;
  if (auto code = cache.find(key)) return *code;
  std::string code = own_nvrtc().compile(source, target, portable);
  cache.store(key, code);
  return code;
}

}  // namespace tempra::cuda
