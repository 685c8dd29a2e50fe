#include "cuda/management.h"

#include <array>

#include "base/error.h"
#include "cuda/library.h"

namespace tempra::cuda {
namespace {

/// NVML's header is no part of every toolkit, so the little that is needed is declared here.
struct Nvml : Library {
  struct Memory {
    unsigned long long total, free, used;
  };

  Nvml() : Library("libnvidia-ml.so.1", "install NVIDIA's driver") {
    if (call("nvmlInit_v2") != 0) fail(ErrorCode::device, "NVML does not start");
  }

  template <typename... Arguments>
  int call(const char* name, Arguments... arguments) const {
    return reinterpret_cast<int (*)(Arguments...)>(find(name))(arguments...);
  }
};

}  // namespace

std::string driver_release() {
  std::array<char, 80> text{};
  const Nvml* nvml = try_library<Nvml>().first;
  if (nvml != nullptr) nvml->call("nvmlSystemGetDriverVersion", text.data(), unsigned{text.size()});
  return text.data();
}

std::optional<uint64_t> memory_free_at(const std::string& pci_id) {
  const Nvml* nvml = try_library<Nvml>().first;
  void* device = nullptr;
  Nvml::Memory memory{};
  bool known = nvml != nullptr &&
               nvml->call("nvmlDeviceGetHandleByPciBusId_v2", pci_id.c_str(), &device) == 0 &&
               nvml->call("nvmlDeviceGetMemoryInfo", device, &memory) == 0;
  return known ? std::optional<uint64_t>(memory.free) : std::nullopt;
}

}  // namespace tempra::cuda
