#include "device/stream.h"

#include "base/error.h"
#include "base/log.h"

namespace tempra::device {
namespace {

constexpr int kUnsupported = static_cast<int>(ErrorCode::unsupported);

}  // namespace

void Event::wait() const {
  if (handle_) device_.check(device_.api().wait_event(handle_.get(), nullptr, nullptr));
}

double Event::microseconds_since(const Event& earlier) const {
  double time = 0;
  device_.check(device_.api().wait_event(handle_.get(), earlier.handle_.get(), &time));
  return time;
}

Stream::Stream(Device& device, int threads, std::optional<void*> native)
    : device_(device), handle_(nullptr, device.api().destroy_stream), end_(device) {
  tempra_stream* stream = nullptr;
  device.check(
      device.api().create_stream(device.handle(), native ? &*native : nullptr, threads, &stream));
  handle_.reset(stream);
}

void Stream::transfer(tempra_buffer to, tempra_buffer from, uint64_t size, int kind) {
  if (size > 0) device_.check(device_.api().copy(handle(), to, from, size, kind));
}

void Stream::upload(tempra_buffer to, const void* from, uint64_t size) {
  transfer(to, {const_cast<void*>(from), 0}, size, TEMPRA_COPY_TO_DEVICE);
}

void Stream::download(void* to, tempra_buffer from, uint64_t size) {
  transfer({to, 0}, from, size, TEMPRA_COPY_TO_HOST);
}

void Stream::copy(tempra_buffer to, tempra_buffer from, uint64_t size) {
  transfer(to, from, size, TEMPRA_COPY_ON_DEVICE);
}

void Stream::record(Event& event) {
  tempra_event* mark = event.handle_.release();
  int status = device_.api().record_event(handle(), &mark);
  event.handle_.reset(mark);
  device_.check(status);
}

void Stream::follow(const Event& event) {
  if (event.handle_) device_.check(device_.api().follow_event(handle(), event.handle_.get()));
}

void Stream::synchronize() {
  if (device_.is_synchronous()) return;
  record(end_);
  end_.wait();
}

void Stream::drain() noexcept {
  try {
    synchronize();
  } catch (const Error& error) {
    log_line(Severity::debug, "{} did not finish its work: {}", device_.text(), error.what());
  }
}

std::optional<CapturedGraph> Stream::capture(const std::function<void()>& launches, int lanes) {
  const tempra_plugin& api = device_.api();
  int status = device_.captures() ? api.begin_capture(handle(), lanes) : kUnsupported;
  if (status == kUnsupported) return std::nullopt;
  device_.check(status);
  tempra_graph* graph = nullptr;
  try {
    launches();
  } catch (...) {
    if (api.end_capture(handle(), &graph) == 0) api.destroy_graph(graph);
    throw;
  }
  device_.check(api.end_capture(handle(), &graph));
  return CapturedGraph(graph, api.destroy_graph);
}

bool Stream::launch(const CapturedGraph& graph) {
  int status = device_.api().launch_graph(graph.get(), handle());
  if (status != kUnsupported) device_.check(status);
  return status == 0;
}

Prepared::Prepared(const Kernel& kernel, Stream& stream, std::span<const int64_t> symbols)
    : device_(stream.device()), kernel_(kernel), handle_(nullptr, device_.api().unprepare) {
  tempra_prepared* prepared = nullptr;
  device_.check(device_.api().prepare(kernel.handle(), stream.handle(), symbols.data(), &prepared,
                                      &workspace_));
  handle_.reset(prepared);
}

void Prepared::launch(const tempra_buffer* inputs, const tempra_buffer* outputs,
                      tempra_buffer workspace, const Kernel* previous, uint32_t tag) const {
  tempra_launch launch{sizeof launch,
                       inputs,
                       outputs,
                       workspace,
                       previous != nullptr ? previous->handle() : nullptr,
                       tag};
  device_.check(device_.api().launch(handle_.get(), &launch));
}

}  // namespace tempra::device
