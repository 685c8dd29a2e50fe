// The OpenCL back end's devices and entry point. It is never the default device.
#include <dlfcn.h>

#include <bit>

#include "base/error.h"
#include "clblast.h"

namespace tempra::opencl {
namespace {

constexpr const char* kNoDriver =
    "no OpenCL driver offers a device; install its maker's, or pocl-opencl-icd for the CPU";

std::vector<Tactic> loop_tactics(const sdk::Region& region) {
  if (region.graph.outputs.size() != 1) return {};  // A recipe binds one.
  std::vector<Tactic> tactics;
  for (sdk::GeneratedTactic& generated : sdk::generated_tactics(region)) {
    generated.tactic.flags &= ~TEMPRA_TACTIC_CAPTURABLE;
    tactics.push_back({generated.tactic, [schedule = generated.schedule](Recipe& recipe) {
                         for (auto& source :
                              sdk::generate(recipe.region, schedule, sdk::Dialect::opencl))
                           recipe.add(std::move(source));
                       }});
  }
  return tactics;
}

/// With no platform named, the choice of one is the loader's.
Owned<cl_context> make_context(cl_device_id device) {
  cl_context_properties platform = 0;
  check(clGetDeviceInfo(device, CL_DEVICE_PLATFORM, sizeof platform, &platform, nullptr),
        "clGetDeviceInfo");
  const cl_context_properties properties[] = {CL_CONTEXT_PLATFORM, platform, 0};
  return create(clReleaseContext, clCreateContext, properties, 1, &device, nullptr, nullptr);
}

/// Of a group that has one axis.
size_t largest_group(cl_device_id device) {
  std::vector<size_t> axes(property<cl_uint>(device, CL_DEVICE_MAX_WORK_ITEM_DIMENSIONS));
  check(clGetDeviceInfo(device, CL_DEVICE_MAX_WORK_ITEM_SIZES, axes.size() * sizeof(size_t),
                        axes.data(), nullptr),
        "clGetDeviceInfo");
  return std::min(axes.at(0), property<size_t>(device, CL_DEVICE_MAX_WORK_GROUP_SIZE));
}

class Device : public sdk::Device {
 public:
  explicit Device(cl_device_id device)
      : device_(device), context_(make_context(device)), programs_(context_.get(), device) {}

  /// OpenCL does not tell what others hold.
  uint64_t memory_free() override { return property<cl_ulong>(device_, CL_DEVICE_GLOBAL_MEM_SIZE); }

  void* allocate(uint64_t size) override {
    // A driver that finds the memory only at its first use may accept any size.
    if (auto most = property<cl_ulong>(device_, CL_DEVICE_MAX_MEM_ALLOC_SIZE); size > most) {
      fail(ErrorCode::out_of_memory,
           "OpenCL: a buffer of {} bytes is over the device's largest, {}", size, most);
    }
    return create(clReleaseMemObject, clCreateBuffer, context_.get(), CL_MEM_READ_WRITE,
                  std::max<uint64_t>(size, 1), nullptr)
        .release();
  }

  void release(void* handle) override { clReleaseMemObject(static_cast<cl_mem>(handle)); }

  std::unique_ptr<sdk::Stream> make_stream(std::optional<void*> native, int /*threads*/) override {
    if (native) fail(ErrorCode::unsupported, "the OpenCL back end cannot run on a caller's stream");
    return std::make_unique<Stream>(context_.get(), device_);
  }

  std::vector<sdk::Tactic> list_tactics(const sdk::Region& region) override {
    std::vector<Tactic> library = clblast_tactics(region);
    if (!library.empty() && (sdk::setting_is_on("blas_fallback") || !has_clblast()))
      library.clear();
    std::vector<sdk::Tactic> all;
    for (const Tactic& tactic : library) all.push_back(tactic.description);
    for (const Tactic& tactic : loop_tactics(fitted(region))) all.push_back(tactic.description);
    return all;
  }

  std::string compile(const sdk::Region& region, std::string_view tactic) override {
    fitted_recipe(region, tactic);  // The driver keeps the code, in its own cache.
    return {};
  }

  std::unique_ptr<sdk::Kernel> load(const sdk::Region& region, std::string_view tactic,
                                    std::string_view /*code*/) override {
    return fitted_recipe(region, tactic);
  }

 private:
  /// Only a kernel that is built tells its own limit, so one that is over it is written again.
  std::unique_ptr<Recipe> fitted_recipe(const sdk::Region& region, std::string_view tactic) {
    for (sdk::Region fit = fitted(region);;) {
      auto recipe = std::make_unique<Recipe>(fit, programs_);
      find(recipe->region, tactic).write(*recipe);
      std::optional<size_t> limit = recipe->exceeded_limit();
      if (!limit) return recipe;
      auto most = static_cast<int>(std::bit_floor(*limit));
      if (most == 0 || most >= fit.most_threads) {
        fail(ErrorCode::unsupported,
             "the tactic {} needs groups of over {} threads, which the device does not run",
             quote(tactic), *limit);
      }
      fit.most_threads = most;
    }
  }

  sdk::Region fitted(sdk::Region region) const {
    size_t most = largest_group(device_);
    region.most_threads =
        static_cast<int>(std::bit_floor(std::min<size_t>(most, region.most_threads)));
    return region;
  }

  static Tactic find(const sdk::Region& region, std::string_view name) {
    for (Tactic& tactic :
         name.starts_with("clblast.") ? clblast_tactics(region) : loop_tactics(region)) {
      if (tactic.description.name == name) return std::move(tactic);
    }
    fail(ErrorCode::unsupported, "the region has no tactic {} in groups of at most {} threads",
         quote(name), region.most_threads);
  }

  cl_device_id device_;
  Owned<cl_context> context_;
  Programs programs_;
};

class Backend : public sdk::Backend {
 public:
  std::vector<sdk::DeviceDescription> describe_devices() override {
    constexpr cl_uint kMost = 64;
    std::vector<cl_platform_id> platforms(kMost);
    cl_uint count = 0;
    clGetPlatformIDs(kMost, platforms.data(), &count);
    platforms.resize(std::min(count, kMost));
    for (cl_platform_id platform : platforms) {
      std::vector<cl_device_id> found(kMost);
      if (clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, kMost, found.data(), &count) != CL_SUCCESS)
        continue;
      devices_.insert(devices_.end(), found.begin(), found.begin() + std::min(count, kMost));
    }
    if (devices_.empty()) fail(ErrorCode::device, "{}", kNoDriver);
    std::vector<sdk::DeviceDescription> descriptions;
    for (cl_device_id device : devices_) {
      descriptions.push_back({
          .name = text_property(device, CL_DEVICE_NAME),
          .vendor = text_property(device, CL_DEVICE_VENDOR),
          .architecture = "opencl",
          .libraries = fmt::format("tempra {}\ndriver {}", TEMPRA_VERSION,
                                   text_property(device, CL_DRIVER_VERSION)),
          .rank = -1,
          .compute_units = static_cast<int>(property<cl_uint>(device, CL_DEVICE_MAX_COMPUTE_UNITS)),
          .numa_node =
              (property<cl_device_type>(device, CL_DEVICE_TYPE) & CL_DEVICE_TYPE_CPU) != 0 ? 0 : -1,
          .alignment = kAlignment,
          .memory_total = property<cl_ulong>(device, CL_DEVICE_GLOBAL_MEM_SIZE),
      });
    }
    return descriptions;
  }

  std::unique_ptr<sdk::Device> open(int index) override {
    return std::make_unique<Device>(devices_.at(index));
  }

  std::vector<sdk::LibraryDescription> describe_libraries() override {
    std::vector<sdk::LibraryDescription> all;
    Dl_info loader{};
    dladdr(reinterpret_cast<void*>(&clGetPlatformIDs), &loader);
    std::string path = loader.dli_fname != nullptr ? loader.dli_fname : "";
    if (devices_.empty()) all.push_back({"driver", "", path, kNoDriver});
    for (cl_device_id device : devices_)
      all.push_back({"driver", text_property(device, CL_DEVICE_VERSION), path});
    all.push_back(describe_clblast());
    return all;
  }

 private:
  std::vector<cl_device_id> devices_;
};

}  // namespace
}  // namespace tempra::opencl

const tempra_plugin* tempra_plugin_entry(const tempra_host* host) {
  return tempra::sdk::make_plugin(host, "opencl", std::make_unique<tempra::opencl::Backend>());
}
