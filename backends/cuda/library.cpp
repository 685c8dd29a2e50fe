#include "cuda/library.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <vector>

#include "base/error.h"
#include "base/file.h"
#include "sdk/backend.h"

namespace tempra::cuda {
namespace {

/// The empty path stands for the dynamic linker's own search, which also finds a copy that
/// another package has already loaded.
std::vector<std::filesystem::path> folders() {
  std::vector<std::filesystem::path> all = {""};
  Dl_info self{};
  if (dladdr(reinterpret_cast<void*>(&folders), &self) != 0) {
    std::filesystem::path folder = std::filesystem::path(self.dli_fname).parent_path();
    for (const char* packages : {"..", "../.."}) {
      for (const char* wheel : {"nvidia/cu13/lib", "nvidia/cudnn/lib"}) {
        all.push_back(folder / packages / wheel);
      }
    }
  }
  if (const char* home = std::getenv("CUDA_HOME"))
    all.push_back(std::filesystem::path(home) / "lib64");
  all.emplace_back("/usr/local/cuda/lib64");
  return all;
}

/// The dynamic linker loads a file once, so this loads a copy in memory. Null if that fails.
void* load_copy(const std::string& path) {
  auto file = MappedFile::open(path);
  std::string_view rest = file->bytes();
  int copy = memfd_create("tempra", MFD_CLOEXEC);
  while (copy >= 0 && !rest.empty()) {
    ssize_t written = write(copy, rest.data(), rest.size());
    if (written <= 0) break;
    rest.remove_prefix(written);
  }
  std::string name = fmt::format("/proc/self/fd/{}", copy);
  void* handle = rest.empty() ? dlopen(name.c_str(), RTLD_LAZY | RTLD_LOCAL) : nullptr;
  // A loaded copy keeps its descriptor: the linker would take a later file of that name for it.
  if (copy >= 0 && handle == nullptr) close(copy);
  return handle;
}

}  // namespace

Library::Library(const std::string& file, const std::string& mend, bool apart) : mend_(mend) {
  std::string cause;
  for (const auto& folder : folders()) {
    handle_ = dlopen((folder / file).c_str(), RTLD_LAZY | RTLD_LOCAL);
    if (handle_ != nullptr) break;
    if (cause.empty()) cause = dlerror();
  }
  if (handle_ == nullptr) fail(ErrorCode::device, "{}; {}", cause, mend);
  link_map* map = nullptr;
  path_ = dlinfo(handle_, RTLD_DI_LINKMAP, static_cast<void*>(&map)) == 0 ? map->l_name : file;
  if (!apart) return;
  if (void* copy = load_copy(path_)) {
    handle_ = copy;
  } else {
    sdk::log(sdk::LogLevel::warning,
             fmt::format("cannot load a private copy of {}, so other libraries in this process may "
                         "change how kernels are compiled",
                         quote(path_)));
  }
}

void* Library::find(const char* function) const {
  void* address = dlsym(handle_, function);
  if (address == nullptr) {
    fail(ErrorCode::device, "{} is too old, as it lacks {}; {}", quote(path_), function, mend_);
  }
  return address;
}

void Library::require(Version found, Version least) const {
  if (found.major == least.major && found.minor >= least.minor) return;
  fail(ErrorCode::device, "{} is version {}, and Tempra needs {} or a later {}.x; {}", quote(path_),
       found.text(), least.text(), least.major, mend_);
}

std::string Version::text() const {
  return patch < 0 ? fmt::format("{}.{}", major, minor)
                   : fmt::format("{}.{}.{}", major, minor, patch);
}

}  // namespace tempra::cuda
