#pragma once

#include <functional>
#include <optional>
#include <span>
#include <utility>

#include "device/device.h"

namespace tempra::device {

/// A mark on a stream. Any thread may wait for it.
class Event {
 public:
  explicit Event(Device& device) : device_(device), handle_(nullptr, device.api().destroy_event) {}

  void wait() const;
  /// Waits, and gives the time from `earlier` to this mark.
  double microseconds_since(const Event& earlier) const;

 private:
  friend class Stream;
  Device& device_;
  Owned<tempra_event> handle_;
};

using CapturedGraph = Owned<tempra_graph>;

/// An ordered queue of work, for one thread at a time.
class Stream {
 public:
  Stream(Device& device, int threads, std::optional<void*> native = std::nullopt);

  Device& device() const { return device_; }
  tempra_stream* handle() const { return handle_.get(); }

  // The host's side of a copy must live until the copy is complete.
  void upload(tempra_buffer to, const void* from, uint64_t size);
  void download(void* to, tempra_buffer from, uint64_t size);
  void copy(tempra_buffer to, tempra_buffer from, uint64_t size);

  // These two wait.
  void fill(tempra_buffer to, uint64_t size, char byte);
  std::string read(tempra_buffer from, uint64_t size);

  void record(Event& event);
  /// Later work comes after the mark that `event` holds now.
  void follow(const Event& event);
  /// An error while the stream's owner captures it.
  void synchronize();
  /// As `synchronize`, for a path that is already failing and is about to free memory.
  void drain() noexcept;
  /// Whether work that is complete has met a bad index, which stays on record.
  bool has_fault();
  uint32_t take_fault() { return has_fault() ? std::exchange(fault_, 0) : 0; }

  /// What `launches` starts, as a graph and without running it. Nothing, and `launches` is not
  /// called, where this stream cannot be captured now.
  std::optional<CapturedGraph> capture(const std::function<void()>& launches, int lanes = 1);
  /// Within a capture, the lane that later launches and events go to.
  void select_lane(int lane) { device_.api().select_lane(handle(), lane); }
  /// False where a graph cannot be launched now, as when the stream's owner is capturing.
  bool launch(const CapturedGraph& graph);

  /// Whether it is a caller's stream, which that caller is capturing.
  bool is_captured() const {
    return borrowed_ && device_.api().is_captured != nullptr &&
           device_.api().is_captured(handle()) != 0;
  }
  /// Its companion on the CPU, for the layers that run there.
  Stream& on_host();

 private:
  void transfer(tempra_buffer to, tempra_buffer from, uint64_t size, int kind);

  Device& device_;
  const int threads_;
  const bool borrowed_;
  Owned<tempra_stream> handle_;
  std::unique_ptr<Stream> host_;
  Event end_;
  uint32_t fault_ = 0;
};

class HostLayer;

/// A kernel at fixed sizes on one stream. Both must outlive it.
class Prepared {
 public:
  Prepared(const Kernel& kernel, Stream& stream, std::span<const int64_t> symbols);

  const Kernel& kernel() const { return kernel_; }
  uint64_t workspace() const { return workspace_; }
  void launch(const tempra_buffer* inputs, const tempra_buffer* outputs, tempra_buffer workspace,
              const Kernel* previous, uint32_t tag) const;

 private:
  Device& device_;
  const Kernel& kernel_;
  Owned<tempra_prepared> handle_;
  std::shared_ptr<const HostLayer> host_layer_;  // In place of the handle.
  uint64_t workspace_ = 0;
};

}  // namespace tempra::device
