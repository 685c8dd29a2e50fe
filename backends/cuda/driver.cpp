#include "cuda/driver.h"

#include <atomic>

#include "base/error.h"

namespace tempra::cuda {
namespace {

constexpr const char* kMend = "install NVIDIA's driver, version 580 or later";

struct Event : sdk::Event {
  CUcontext context = nullptr;
  std::shared_ptr<CUevent_st> event;

  void wait() override {
    Scope scope(context);
    check(driver().cuEventSynchronize(event.get()), "running on the GPU");
  }

  double microseconds_since(sdk::Event& earlier) override {
    Scope scope(context);
    float milliseconds = 0;
    check(driver().cuEventElapsedTime(&milliseconds, static_cast<Event&>(earlier).event.get(),
                                      event.get()),
          "reading a timer");
    return milliseconds * 1000.0;
  }
};

struct Graph : sdk::CapturedGraph {
  std::shared_ptr<CUgraphExec_st> executable;
};

/// The caller then launches each kernel itself, into its owner's capture.
void expect_uncaptured(CUstream stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  check(driver().cuStreamIsCapturing(stream, &status), "asking whether a stream is captured");
  if (status != CU_STREAM_CAPTURE_STATUS_NONE) {
    fail(ErrorCode::unsupported, "the stream's owner is capturing it");
  }
}

}  // namespace

Driver::Driver() : Library("libcuda.so.1", kMend) {}

const Driver& driver() {
  static const Driver* const api = [] {
    auto loaded = std::make_unique<Driver>();
    int version = 0;
    loaded->cuDriverGetVersion(&version);
    if (version / 1000 < CUDA_VERSION / 1000) {
      fail(ErrorCode::device, "{} supports CUDA {}.{}, and Tempra needs {}.0; {}",
           quote(loaded->path()), version / 1000, version % 1000 / 10, CUDA_VERSION / 1000, kMend);
    }
    return loaded.release();
  }();
  return *api;
}

void check(CUresult result, std::string_view action) {
  if (result == CUDA_SUCCESS) return;
  const char* text = "unknown error";
  driver().cuGetErrorString(result, &text);
  fail(result == CUDA_ERROR_OUT_OF_MEMORY ? ErrorCode::out_of_memory : ErrorCode::device,
       "CUDA error {} while {}: {}", static_cast<int>(result), action, text != nullptr ? text : "");
}

Scope::Scope(CUcontext context) noexcept
    : pushed_(driver().cuCtxPushCurrent(context) == CUDA_SUCCESS) {}

Scope::~Scope() {
  CUcontext popped = nullptr;
  if (pushed_) driver().cuCtxPopCurrent(&popped);
}

Stream::Stream(CUcontext context, std::optional<void*> native) : context_(context) {
  Scope scope(context_);
  CUstream created = nullptr;
  check(driver().cuStreamCreate(&created, CU_STREAM_NON_BLOCKING), "creating a stream");
  own_ = own(context_, created, driver().cuStreamDestroy);
  stream_ = static_cast<CUstream>(native.value_or(created));
  void* word = nullptr;
  check(driver().cuMemHostAlloc(&word, sizeof(uint32_t), CU_MEMHOSTALLOC_DEVICEMAP),
        "pinning memory");
  fault_ = own(context_, static_cast<uint32_t*>(word), driver().cuMemFreeHost);
  *fault_ = 0;
}

void Stream::copy(tempra_buffer to, tempra_buffer from, uint64_t size, int /*kind*/) {
  Scope scope(context_);
  auto pointer = [](tempra_buffer buffer) {
    return reinterpret_cast<CUdeviceptr>(sdk::address(buffer));
  };
  check(driver().cuMemcpyAsync(pointer(to), pointer(from), size, get()), "copying");
}

uint32_t Stream::take_fault() { return std::atomic_ref(*fault_).exchange(0); }

std::unique_ptr<sdk::Event> Stream::make_event() {
  Scope scope(context_);
  CUevent created = nullptr;
  check(driver().cuEventCreate(&created, CU_EVENT_DEFAULT), "creating an event");
  auto event = std::make_unique<Event>();
  event->context = context_;
  event->event = own(context_, created, driver().cuEventDestroy);
  return event;
}

void Stream::record(sdk::Event& event) {
  Scope scope(context_);
  check(driver().cuEventRecord(static_cast<Event&>(event).event.get(), get()),
        "recording an event");
}

void Stream::begin_capture() {
  Scope scope(context_);
  expect_uncaptured(stream_);
  check(driver().cuStreamBeginCapture(own_.get(), CU_STREAM_CAPTURE_MODE_THREAD_LOCAL),
        "starting a capture");
  capturing_ = true;
}

std::unique_ptr<sdk::CapturedGraph> Stream::end_capture() {
  Scope scope(context_);
  capturing_ = false;
  CUgraph captured = nullptr;
  check(driver().cuStreamEndCapture(own_.get(), &captured), "ending a capture");
  auto owner = own(context_, captured, driver().cuGraphDestroy);
  CUgraphExec executable = nullptr;
  check(driver().cuGraphInstantiateWithFlags(&executable, captured, 0), "instantiating a graph");
  auto graph = std::make_unique<Graph>();
  graph->executable = own(context_, executable, driver().cuGraphExecDestroy);
  return graph;
}

void Stream::launch(sdk::CapturedGraph& graph) {
  Scope scope(context_);
  expect_uncaptured(stream_);
  check(driver().cuGraphLaunch(static_cast<Graph&>(graph).executable.get(), stream_),
        "launching a graph");
}

}  // namespace tempra::cuda
