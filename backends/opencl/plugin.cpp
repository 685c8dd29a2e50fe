// The OpenCL back end: the shared generator's kernels and nothing else. It lets a machine with no
// GPU run the logic that the CUDA back end runs, and is never the default device.
#include <CL/cl.h>

#include <map>

#include "base/error.h"
#include "sdk/artifacts.h"
#include "sdk/generator.h"

namespace tempra::opencl {
namespace {

constexpr int64_t kAlignment = 128;

void check(cl_int status, std::string_view call) {
  if (status == CL_SUCCESS) return;
  bool memory = status == CL_MEM_OBJECT_ALLOCATION_FAILURE || status == CL_OUT_OF_HOST_MEMORY ||
                status == CL_INVALID_BUFFER_SIZE;
  fail(memory ? ErrorCode::out_of_memory : ErrorCode::device, "OpenCL: {} failed with status {}",
       call, status);
}

template <typename Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cl_int (*)(Handle)>;

/// Calls a function that gives a new object and takes its status last.
template <typename Handle, typename Create, typename... Args>
Owned<Handle> create(cl_int (*release)(Handle), Create function, Args... args) {
  cl_int status = CL_SUCCESS;
  Owned<Handle> object(function(args..., &status), release);
  check(status, "creating an object");
  return object;
}

template <typename T>
T property(cl_device_id device, cl_device_info name) {
  T value{};
  check(clGetDeviceInfo(device, name, sizeof value, &value, nullptr), "clGetDeviceInfo");
  return value;
}

std::string text_property(cl_device_id device, cl_device_info name) {
  size_t size = 0;
  check(clGetDeviceInfo(device, name, 0, nullptr, &size), "clGetDeviceInfo");
  std::string text(size, '\0');
  check(clGetDeviceInfo(device, name, size, text.data(), nullptr), "clGetDeviceInfo");
  return text.substr(0, text.find('\0'));
}

struct Event : sdk::Event {
  Owned<cl_event> event{nullptr, clReleaseEvent};

  void wait() override {
    cl_event handle = event.get();
    check(clWaitForEvents(1, &handle), "clWaitForEvents");
  }
  double microseconds_since(sdk::Event& earlier) override {
    return static_cast<double>(end() - static_cast<Event&>(earlier).end()) / 1000;
  }
  cl_ulong end() const {
    cl_ulong time = 0;
    check(
        clGetEventProfilingInfo(event.get(), CL_PROFILING_COMMAND_END, sizeof time, &time, nullptr),
        "clGetEventProfilingInfo");
    return time;
  }
};

struct Stream : sdk::Stream {
  uint32_t no_fault = 0;
  Owned<cl_command_queue> queue;
  Owned<cl_mem> fault;

  Stream(cl_context context, cl_device_id device)
      : queue(create(clReleaseCommandQueue, clCreateCommandQueue, context, device,
                     CL_QUEUE_PROFILING_ENABLE)),
        fault(create(clReleaseMemObject, clCreateBuffer, context, CL_MEM_COPY_HOST_PTR,
                     sizeof no_fault, &no_fault)) {}

  void copy(tempra_buffer to, tempra_buffer from, uint64_t size, int kind) override {
    auto* target = static_cast<cl_mem>(to.handle);
    auto* source = static_cast<cl_mem>(from.handle);
    if (kind == TEMPRA_COPY_TO_DEVICE) {
      check(clEnqueueWriteBuffer(queue.get(), target, CL_FALSE, to.offset, size, sdk::address(from),
                                 0, nullptr, nullptr),
            "clEnqueueWriteBuffer");
    } else if (kind == TEMPRA_COPY_TO_HOST) {
      check(clEnqueueReadBuffer(queue.get(), source, CL_FALSE, from.offset, size, sdk::address(to),
                                0, nullptr, nullptr),
            "clEnqueueReadBuffer");
    } else {
      check(clEnqueueCopyBuffer(queue.get(), source, target, from.offset, to.offset, size, 0,
                                nullptr, nullptr),
            "clEnqueueCopyBuffer");
    }
  }

  uint32_t take_fault() override {
    uint32_t tag = 0;
    copy({&tag, 0}, {fault.get(), 0}, sizeof tag, TEMPRA_COPY_TO_HOST);
    copy({fault.get(), 0}, {&no_fault, 0}, sizeof tag, TEMPRA_COPY_TO_DEVICE);
    check(clFinish(queue.get()), "clFinish");
    return tag;
  }

  std::unique_ptr<sdk::Event> make_event() override { return std::make_unique<Event>(); }

  void record(sdk::Event& event) override {
    cl_event marker = nullptr;
    check(clEnqueueMarkerWithWaitList(queue.get(), 0, nullptr, &marker),
          "clEnqueueMarkerWithWaitList");
    static_cast<Event&>(event).event.reset(marker);
    check(clFlush(queue.get()), "clFlush");
  }
};

struct Program {
  sdk::KernelSource source;
  Owned<cl_program> program;
};

class Prepared : public sdk::Prepared {
 public:
  Prepared(const sdk::Region& region, const std::vector<Program>& programs, Stream& stream,
           std::span<const int64_t> symbols)
      : region_(region),
        programs_(programs),
        stream_(stream),
        symbols_(symbols.begin(), symbols.end()) {
    for (const Program& program : programs) {
      kernels_.push_back(create(clReleaseKernel, clCreateKernel, program.program.get(), "run"));
      for (const auto& [buffer, bytes] : program.source.scratch) {
        scratch_[buffer] = workspace_;
        workspace_ += (ceil_div(bytes, kAlignment) * kAlignment).evaluate(symbols);
      }
    }
  }

  uint64_t workspace() const override { return workspace_; }

  void launch(const tempra_launch& launch) override {
    for (size_t i = 0; i < programs_.size(); ++i) {
      int64_t turns = programs_[i].source.rounds.value_or(1).evaluate(symbols_);
      for (int64_t turn = 0; turn < turns; ++turn) enqueue(launch, i, turn);
    }
  }

 private:
  tempra_buffer find(const tempra_launch& launch, ir::ValueId buffer) const {
    if (auto scratch = scratch_.find(buffer); scratch != scratch_.end()) {
      return {launch.workspace.handle, launch.workspace.offset + scratch->second};
    }
    int input = buffer == sdk::kResult ? -1 : region_.input_index(buffer);
    return input >= 0 ? launch.inputs[input] : launch.outputs[0];
  }

  void enqueue(const tempra_launch& launch, size_t program, int64_t turn) {
    const sdk::KernelSource& source = programs_[program].source;
    cl_kernel kernel = kernels_[program].get();
    cl_uint next = 0;
    auto pass = [&](const auto& value) {
      check(clSetKernelArg(kernel, next++, sizeof value, &value), "clSetKernelArg");
    };
    auto pass_buffer = [&](tempra_buffer buffer) {
      pass(buffer.handle);
      pass(buffer.offset);
    };
    if (source.rounds) pass(turn);
    for (ir::ValueId buffer : source.buffers) pass_buffer(find(launch, buffer));
    for (int64_t size : symbols_) pass(size);
    pass_buffer({stream_.fault.get(), 0});
    pass(launch.tag);
    size_t local = source.threads;
    size_t global = local * source.blocks.evaluate(symbols_);
    if (global == 0) return;
    check(clEnqueueNDRangeKernel(stream_.queue.get(), kernel, 1, nullptr, &global, &local, 0,
                                 nullptr, nullptr),
          "clEnqueueNDRangeKernel");
  }

  const sdk::Region& region_;
  const std::vector<Program>& programs_;
  Stream& stream_;
  std::vector<int64_t> symbols_;
  std::vector<Owned<cl_kernel>> kernels_;
  std::map<ir::ValueId, uint64_t> scratch_;  ///< Offsets in the workspace.
  uint64_t workspace_ = 0;
};

struct Kernel : sdk::Kernel {
  const sdk::Region& region;
  std::vector<Program> programs;

  explicit Kernel(const sdk::Region& region) : region(region) {}
  std::unique_ptr<sdk::Prepared> prepare(sdk::Stream& stream,
                                         std::span<const int64_t> symbols) const override {
    return std::make_unique<Prepared>(region, programs, static_cast<Stream&>(stream), symbols);
  }
};

class Device : public sdk::Device {
 public:
  explicit Device(cl_device_id device)
      : device_(device),
        context_(
            create(clReleaseContext, clCreateContext, nullptr, 1, &device_, nullptr, nullptr)) {}

  uint64_t memory_free() override { return property<cl_ulong>(device_, CL_DEVICE_GLOBAL_MEM_SIZE); }

  void* allocate(uint64_t size) override {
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
    std::vector<sdk::Tactic> tactics;
    for (auto& generated : sdk::generated_tactics(region))
      tactics.push_back(std::move(generated.tactic));
    return tactics;
  }

  // The code is the source: drivers keep their own caches, and their binaries do not travel.
  std::string compile(const sdk::Region& region, std::string_view tactic) override {
    std::vector<std::string> texts;
    for (auto& source : sources(region, tactic)) texts.push_back(std::move(source.text));
    return sdk::join_artifacts(texts);
  }

  std::unique_ptr<sdk::Kernel> load(const sdk::Region& region, std::string_view tactic,
                                    std::string_view code) override {
    if (code != compile(region, tactic)) {
      fail(ErrorCode::invalid_engine, "the kernels of {} are from another build of Tempra", tactic);
    }
    auto kernel = std::make_unique<Kernel>(region);
    for (sdk::KernelSource& source : sources(region, tactic)) {
      auto program = build(source.text);
      kernel->programs.push_back({std::move(source), std::move(program)});
    }
    return kernel;
  }

 private:
  static std::vector<sdk::KernelSource> sources(const sdk::Region& region, std::string_view name) {
    for (const auto& [tactic, schedule] : sdk::generated_tactics(region)) {
      if (tactic.name == name) return sdk::generate(region, schedule, sdk::Dialect::opencl);
    }
    fail(ErrorCode::unsupported, "the region has no tactic {}", quote(name));
  }

  Owned<cl_program> build(const std::string& source) const {
    const char* text = source.c_str();
    auto program =
        create(clReleaseProgram, clCreateProgramWithSource, context_.get(), 1, &text, nullptr);
    if (clBuildProgram(program.get(), 1, &device_, "-w", nullptr, nullptr) == CL_SUCCESS)
      return program;
    std::string log(1 << 16, '\0');
    clGetProgramBuildInfo(program.get(), device_, CL_PROGRAM_BUILD_LOG, log.size(), log.data(),
                          nullptr);
    fail(ErrorCode::device, "OpenCL cannot build a kernel: {}", log.substr(0, log.find('\0')));
  }

  cl_device_id device_;
  Owned<cl_context> context_;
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
    if (devices_.empty()) fail(ErrorCode::device, "no OpenCL driver offers a device");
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
          .alignment = kAlignment,
          .memory_total = property<cl_ulong>(device, CL_DEVICE_GLOBAL_MEM_SIZE),
      });
    }
    return descriptions;
  }

  std::unique_ptr<sdk::Device> open(int index) override {
    return std::make_unique<Device>(devices_.at(index));
  }

 private:
  std::vector<cl_device_id> devices_;
};

}  // namespace
}  // namespace tempra::opencl

const tempra_plugin* tempra_plugin_entry(const tempra_host* host) {
  return tempra::sdk::make_plugin(host, "opencl", std::make_unique<tempra::opencl::Backend>());
}
