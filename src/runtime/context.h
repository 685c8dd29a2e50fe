#pragma once

#include <deque>
#include <future>
#include <memory>
#include <mutex>

#include "runtime/executor.h"
#include "runtime/pipeline.h"

namespace tempra::runtime {

/// Sees each layer once it has run. `read` gives its inputs and its outputs.
using Observer = std::function<void(const plan::Step& layer, const ir::Ints& symbols,
                                    const std::function<Tensor(ValueId)>& read)>;

/// One caller's runs, in order. Any thread may `wait`; all else serves one thread at a time.
class Context {
 public:
  /// An enqueued run: in the pipeline, or on the stream, or with neither in the caller's capture.
  struct Ticket {
    std::shared_future<void> job;
    std::shared_ptr<device::Event> event;
    uint64_t number = 0;
  };

  explicit Context(std::shared_ptr<const Engine> engine, const ContextOptions& options = {});
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context();

  TensorMap run(const TensorMap& inputs, const Observer& observer = {});
  Ticket enqueue(const TensorMap& inputs, const TensorMap& outputs);
  void wait(const Ticket& ticket);
  std::vector<LayerTime> profile(const TensorMap& inputs);
  /// Waits for its runs, and lets go of its memory.
  void trim();

 private:
  /// A bad index, met in one of these runs: the device does not say which.
  struct Fault {
    uint64_t first;
    uint64_t last;
    uint32_t tag;
  };

  void run_and_wait(Request& request, const Interceptor& interceptor,
                    const device::Event* ready = nullptr);
  device::Stream* callers_stream() { return own_stream_ ? nullptr : &executor_.stream(); }
  void note_faults(uint64_t complete);
  [[noreturn]] void fail_on_index(uint32_t tag, bool certain) const;

  std::shared_ptr<const Engine> engine_;
  const bool own_stream_;
  const tracking::Life life_;

  std::mutex mutex_;  // Guards the next six.
  Executor executor_;
  std::vector<std::shared_ptr<device::Event>> events_;
  std::shared_ptr<device::Event> last_event_;
  uint64_t enqueued_ = 0;
  uint64_t examined_ = 0;  // Runs up to this one have had their faults noted.
  std::deque<Fault> faults_;

  std::shared_future<void> last_job_;
  std::optional<Pipeline> pipeline_;  // Made on first use.
};

}  // namespace tempra::runtime
