#include "onednn/library.h"

#include <dlfcn.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <vector>

#include "base/error.h"
#include "tactics.h"

namespace tempra::cpu {
namespace onednn {
namespace {

/// Beside the plugin, or else where the build found it. Empty if it is in neither place.
std::filesystem::path find_file() {
  std::filesystem::path built(TEMPRA_ONEDNN_LIBRARY);
  std::error_code ignored;
  if (Dl_info plugin; dladdr(reinterpret_cast<void*>(&find_file), &plugin) != 0) {
    auto beside = std::filesystem::path(plugin.dli_fname).parent_path() / built.filename();
    if (std::filesystem::exists(beside, ignored)) return beside;
  }
  return std::filesystem::exists(built, ignored) ? built : std::filesystem::path();
}

/// A second C library keeps pointing to the process's list of variables, which a later `setenv`
/// frees. So it gets a copy that lasts.
void copy_environment(void* handle) {
  static auto* const copy = new std::vector<char*>;
  auto* theirs = static_cast<char***>(dlsym(handle, "environ"));
  if (theirs == nullptr || theirs == &environ) return;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry)
    copy->push_back(strdup(*entry));
  copy->push_back(nullptr);
  *theirs = copy->data();
}

Library open(const std::filesystem::path& path) {
  Library library;
  void* handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) {
    // It may need a newer libstdc++ than the process has. In a namespace of its own, it gets the
    // one that lies beside it.
    handle = dlmopen(LM_ID_NEWLM, path.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (handle == nullptr) fail(ErrorCode::device, "{}", dlerror());
    copy_environment(handle);
    library.use_locale = reinterpret_cast<decltype(&::uselocale)>(dlsym(handle, "uselocale"));
  }
  auto find = [&]<typename Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(handle, name));
    if (function == nullptr) fail(ErrorCode::device, "it has no {}", name);
  };
  find(library.version, "dnnl_version");
  const dnnl_version_t* found = library.version();
  if (found->major != DNNL_VERSION_MAJOR || found->minor < DNNL_VERSION_MINOR ||
      found->cpu_runtime != DNNL_RUNTIME_THREADPOOL) {
    fail(ErrorCode::device, "it is version {}.{}{}", found->major, found->minor,
         found->cpu_runtime == DNNL_RUNTIME_THREADPOOL ? "" : ", built for another runtime");
  }
#define TEMPRA_FIND(name) find(library.name, "dnnl_" #name);
  TEMPRA_ONEDNN_FUNCTIONS(TEMPRA_FIND)
#undef TEMPRA_FIND
  if (library.engine_create(&library.engine, dnnl_cpu, 0) != dnnl_success) {
    fail(ErrorCode::device, "it has no CPU engine");
  }
  return library;
}

struct Outcome {
  const Library* library = nullptr;
  std::string problem;
};

Outcome load() {
  std::filesystem::path path = find_file();
  std::string mend =
      fmt::format("Install a threadpool build of {}.{} or later, or turn allow_helpers off",
                  DNNL_VERSION_MAJOR, DNNL_VERSION_MINOR);
  if (path.empty()) return {nullptr, "it is not installed. " + mend};
  try {
    return {new Library(open(path)), ""};
  } catch (const Error& error) {
    return {nullptr,
            fmt::format("{} cannot be used: {}. {}", quote(path.string()), error.what(), mend)};
  }
}

const Outcome& outcome() {
  static const auto* const once = new Outcome(load());
  return *once;
}

}  // namespace

const Library* find_library() {
  static const Library* const library = [] {
    if (outcome().library == nullptr) {
      sdk::log(find_file().empty() ? sdk::LogLevel::info : sdk::LogLevel::warning,
               "oneDNN's tactics are withdrawn: " + outcome().problem);
    }
    return outcome().library;
  }();
  // A second C library did not start this thread, so its character tables are not yet set here.
  if (library != nullptr && library->use_locale != nullptr) library->use_locale(LC_GLOBAL_LOCALE);
  return library;
}

void check(dnnl_status_t status, const char* doing) {
  if (status == dnnl_success) return;
  ErrorCode code = status == dnnl_unimplemented   ? ErrorCode::unsupported
                   : status == dnnl_out_of_memory ? ErrorCode::out_of_memory
                                                  : ErrorCode::device;
  fail(code, "oneDNN failed while {}: {}", doing, dnnl().status2str(status));
}

}  // namespace onednn

sdk::LibraryDescription diagnose_onednn() {
  const auto& [library, problem] = onednn::outcome();
  if (library == nullptr) return {"oneDNN", "", "", problem};
  const dnnl_version_t& version = *library->version();
  return {"oneDNN", fmt::format("{}.{}.{}", version.major, version.minor, version.patch),
          onednn::find_file()};
}

std::string describe_onednn() {
  std::filesystem::path path = onednn::find_file();
  if (path.empty()) return {};
  // Loading it just to ask would slow every start. An installed one has its version in its name,
  // and a copy that lies beside the plugin is the one that the plugin was built with.
  std::error_code ignored;
  std::string name = std::filesystem::canonical(path, ignored).filename();
  size_t version = name.find(fmt::format(".so.{}.", DNNL_VERSION_MAJOR));
  if (version != std::string::npos) return fmt::format("oneDNN {}\n", name.substr(version + 4));
  return fmt::format("oneDNN {}.{}\n", DNNL_VERSION_MAJOR, DNNL_VERSION_MINOR);
}

}  // namespace tempra::cpu
