// The CUDA back end's devices and entry point.
#include <array>

#include "base/error.h"
#include "cuda/compiler.h"
#include "cuda/tactics.h"

namespace tempra::cuda {
namespace {

int attribute(CUdevice device, CUdevice_attribute name) {
  int value = 0;
  check(driver().cuDeviceGetAttribute(&value, name, device), "describing a device");
  return value;
}

Target describe(CUdevice device) {
  return {attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) * 10 +
              attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
          attribute(device, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
          attribute(device, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)};
}

CUdevice device_at(int index) {
  CUdevice device = 0;
  check(driver().cuDeviceGet(&device, index), "finding a device");
  return device;
}

class Device : public sdk::Device {
 public:
  explicit Device(CUdevice device) : target_(describe(device)) {
    constexpr int kLeastCapability = 75;
    if (target_.capability < kLeastCapability) {
      fail(ErrorCode::device,
           "the GPU has compute capability {}.{}, and CUDA 13 needs 7.5 or later",
           target_.capability / 10, target_.capability % 10);
    }
    // The primary context, so that memory and streams are shared with other libraries.
    check(driver().cuDevicePrimaryCtxRetain(&target_.context, device), "opening a device");
  }

  uint64_t memory_free() override {
    Scope scope(target_.context);
    size_t free = 0;
    size_t total = 0;
    check(driver().cuMemGetInfo(&free, &total), "reading the free memory");
    return free;
  }

  void* allocate(uint64_t size) override {
    Scope scope(target_.context);
    CUdeviceptr pointer = 0;
    check(driver().cuMemAlloc(&pointer, std::max<uint64_t>(size, 1)),
          fmt::format("allocating {} bytes", size));
    return reinterpret_cast<void*>(pointer);  // NOLINT(performance-no-int-to-ptr)
  }

  void release(void* handle) override {
    Scope scope(target_.context);
    check(driver().cuMemFree(reinterpret_cast<CUdeviceptr>(handle)), "freeing memory");
  }

  void* allocate_pinned(uint64_t size) override {
    Scope scope(target_.context);
    void* address = nullptr;
    check(driver().cuMemHostAlloc(&address, size, 0), fmt::format("pinning {} bytes", size));
    return address;
  }

  void release_pinned(void* address) override {
    Scope scope(target_.context);
    check(driver().cuMemFreeHost(address), "freeing pinned memory");
  }

  bool is_pinned(const void* address, uint64_t size) noexcept override {
    Scope scope(target_.context);
    auto pinned = [](CUdeviceptr byte) {
      CUpointer_attribute wanted = CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
      unsigned type = 0;
      void* answer = &type;
      return driver().cuPointerGetAttributes(1, &wanted, &answer, byte) == CUDA_SUCCESS &&
             type == CU_MEMORYTYPE_HOST;
    };
    auto first = reinterpret_cast<CUdeviceptr>(address);
    return pinned(first) && pinned(first + size - 1);
  }

  std::unique_ptr<sdk::Stream> make_stream(std::optional<void*> native, int /*threads*/) override {
    return std::make_unique<Stream>(target_.context, native);
  }

  std::vector<sdk::Tactic> list_tactics(const sdk::Region& region) override {
    expect_kernels();
    Scope scope(target_.context);
    std::vector<sdk::Tactic> descriptions;
    for (Tactic& tactic : cuda::list_tactics(target_, region)) {
      sdk::Tactic& description = descriptions.emplace_back(std::move(tactic.description));
      // A library's handle serves one CUDA stream at a time.
      if (description.source == "own" || description.source == "generated") {
        description.flags |= TEMPRA_TACTIC_ANY_LANE;
      }
    }
    return descriptions;
  }

  std::string compile(const sdk::Region& region, std::string_view tactic) override {
    return write(region, tactic, std::nullopt)->code();
  }

  std::unique_ptr<sdk::Kernel> load(const sdk::Region& region, std::string_view tactic,
                                    std::string_view code) override {
    return write(region, tactic, code);
  }

 private:
  std::unique_ptr<Recipe> write(const sdk::Region& region, std::string_view tactic,
                                std::optional<std::string_view> code) const {
    Scope scope(target_.context);
    auto recipe = std::make_unique<Recipe>(target_, region, code);
    find_tactic(target_, region, tactic).write(*recipe);
    return recipe;
  }

  Target target_;
};

class Backend : public sdk::Backend {
 public:
  std::vector<sdk::DeviceDescription> describe_devices() override {
    check(driver().cuInit(0), "starting the driver");
    int count = 0;
    check(driver().cuDeviceGetCount(&count), "counting devices");
    if (count == 0) fail(ErrorCode::device, "the NVIDIA driver reports no GPU");
    std::vector<sdk::DeviceDescription> descriptions;
    for (int index = 0; index < count; ++index) {
      CUdevice device = device_at(index);
      std::array<char, 256> name{};
      check(driver().cuDeviceGetName(name.data(), name.size() - 1, device), "describing a device");
      size_t memory = 0;
      check(driver().cuDeviceTotalMem(&memory, device), "describing a device");
      Target target = describe(device);
      descriptions.push_back({
          .name = name.data(),
          .vendor = "NVIDIA",
          .architecture = fmt::format("sm_{}", target.capability),
          .libraries = library_versions(),
          .flags = TEMPRA_DEVICE_ADDRESSES,
          .rank = 100,
          .compute_units = target.multiprocessors,
          .numa_node = attribute(device, CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID),
          .max_layers = 4,
          .alignment = 256,
          .memory_total = memory,
      });
    }
    return descriptions;
  }

  std::unique_ptr<sdk::Device> open(int index) override {
    return std::make_unique<Device>(device_at(index));
  }
  bool captures() const override { return true; }
  bool pins() const override { return true; }
};

}  // namespace
}  // namespace tempra::cuda

const tempra_plugin* tempra_plugin_entry(const tempra_host* host) {
  return tempra::sdk::make_plugin(host, "cuda", std::make_unique<tempra::cuda::Backend>());
}
