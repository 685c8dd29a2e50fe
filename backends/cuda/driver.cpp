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

std::shared_ptr<CUevent_st> create_event(CUcontext context, unsigned flags) {
  CUevent created = nullptr;
  check(driver().cuEventCreate(&created, flags), "creating an event");
  return own(context, created, driver().cuEventDestroy);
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
  add_lane();
  stream_ = static_cast<CUstream>(native.value_or(lanes_[0].stream.get()));
  void* word = nullptr;
  check(driver().cuMemHostAlloc(&word, sizeof(uint32_t), CU_MEMHOSTALLOC_DEVICEMAP),
        "pinning memory");
  fault_ = own(context_, static_cast<uint32_t*>(word), driver().cuMemFreeHost);
  *fault_ = 0;
}

void Stream::add_lane() {
  CUstream created = nullptr;
  check(driver().cuStreamCreate(&created, CU_STREAM_NON_BLOCKING), "creating a stream");
  auto stream = own(context_, created, driver().cuStreamDestroy);
  lanes_.push_back({std::move(stream), create_event(context_, CU_EVENT_DISABLE_TIMING)});
}

/// Makes one lane's later work follow another's work so far.
CUresult Stream::link(uint32_t from, uint32_t to) const {
  CUevent mark = lanes_[from].mark.get();
  CUresult result = driver().cuEventRecord(mark, lanes_[from].stream.get());
  if (result != CUDA_SUCCESS) return result;
  return driver().cuStreamWaitEvent(lanes_[to].stream.get(), mark, CU_EVENT_WAIT_DEFAULT);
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
  auto event = std::make_unique<Event>();
  event->context = context_;
  event->event = create_event(context_, CU_EVENT_DEFAULT);
  return event;
}

void Stream::record(sdk::Event& event) {
  Scope scope(context_);
  check(driver().cuEventRecord(static_cast<Event&>(event).event.get(), get()),
        "recording an event");
}

void Stream::follow(sdk::Event& event) {
  Scope scope(context_);
  check(driver().cuStreamWaitEvent(get(), static_cast<Event&>(event).event.get(),
                                   CU_EVENT_WAIT_DEFAULT),
        "ordering two streams");
}

bool Stream::lend(void (*body)(void*, void*), void* user) {
  Scope scope(context_);
  body(user, get());
  return true;
}

void Stream::begin_capture(uint32_t lanes) {
  Scope scope(context_);
  expect_uncaptured(stream_);
  while (lanes_.size() < lanes) add_lane();
  check(driver().cuStreamBeginCapture(lanes_[0].stream.get(), CU_STREAM_CAPTURE_MODE_THREAD_LOCAL),
        "starting a capture");
  lane_ = 0;
  // A stream enters a capture by waiting for an event that was recorded in it.
  for (capturing_ = 1; capturing_ < lanes; ++capturing_) {
    CUresult forked = link(0, capturing_);
    if (forked == CUDA_SUCCESS) continue;
    end_capture();
    check(forked, "forking a capture");
  }
}

std::unique_ptr<sdk::CapturedGraph> Stream::end_capture() {
  Scope scope(context_);
  // Where a join fails, the end reports it, and still takes every lane out of the capture.
  for (uint32_t lane = 1; lane < capturing_; ++lane) link(lane, 0);
  capturing_ = 0;
  CUgraph captured = nullptr;
  check(driver().cuStreamEndCapture(lanes_[0].stream.get(), &captured), "ending a capture");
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
