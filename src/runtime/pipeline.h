#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <optional>

#include "runtime/copier.h"
#include "runtime/request.h"

namespace tempra::runtime {

/// Takes a context's runs off its caller's thread. A run has three phases: its large host inputs
/// go to the device, it computes, and its large host outputs come back. Runs pass through each
/// phase alone and in order, so one's copies lie under another's kernels. Where memory is short a
/// run goes alone, and then needs no more than it would outside the pipeline.
class Pipeline {
 public:
  /// The most runs in flight that have buffers on the device: one for each phase.
  static constexpr size_t kCarriers = 3;

  /// Runs a request to its end, on a stream that first follows `ready` if that is not null.
  using Compute = std::function<void(Request& request, const device::Event* ready)>;

  Pipeline(const Engine& engine, Compute compute);
  Pipeline(const Pipeline&) = delete;
  Pipeline& operator=(const Pipeline&) = delete;
  /// Waits for every run.
  ~Pipeline();

  /// For one thread at a time. Once the result is ready, all earlier runs are complete too.
  std::shared_future<void> post(Request request);

 private:
  /// Counts the runs that have left a phase.
  class Gate {
   public:
    void wait_for(uint64_t count, bool spin = false);
    uint64_t count() const { return count_; }
    void advance();

   private:
    std::atomic<uint64_t> count_ = 0;
    std::mutex mutex_;
    std::condition_variable changed_;
  };

  /// A thread that takes one run after another through all the phases, so that a lone run changes
  /// threads only once, and the device's copies of their arrays.
  struct Carrier {
    explicit Carrier(device::Device& device) : uploaded(device) {}

    uint64_t last_posted = 0;  // The poster's.
    // Other carriers read the next two only in their own first phase.
    uint64_t number = 0;
    std::vector<Tensor> host_outputs;  // They own nothing.
    // A run that goes alone takes the buffers of all carriers, and so their runs go alone too.
    std::vector<Tensor> buffers;  // For the inputs, then the outputs.
    bool has_buffers = false;
    std::vector<Transfer> uploads;
    std::vector<Transfer> downloads;
    device::Event uploaded;
    Worker worker;
  };

  /// The host arrays that have left a request, by their places among its operands.
  using Replaced = std::vector<std::pair<size_t, Tensor>>;

  bool is_staged(const Tensor& tensor) const;
  Carrier& choose_carrier(const Request& request);
  void carry(Carrier& carrier, Request request, uint64_t number);
  void wait_for_writers(Carrier& carrier, const Request& request, uint64_t number);
  void grow_buffers(Carrier& carrier, const Request& request);
  void upload(Carrier& carrier, Request& request, Replaced& replaced);
  bool compute_in_line(Carrier& carrier, Request& request);
  void compute_alone(Carrier& carrier, Request& request, const Replaced& replaced);

  const Engine& engine_;
  const Compute compute_;
  const bool pins_;
  uint64_t posted_ = 0;
  size_t last_carrier_ = 0;
  Gate sent_;
  Gate computed_;
  Gate finished_;
  std::mutex buffers_mutex_;  // Held to upload, and to go alone.
  std::optional<Copier> uploader_;
  std::optional<Copier> downloader_;
  std::deque<Carrier> carriers_;
};

}  // namespace tempra::runtime
