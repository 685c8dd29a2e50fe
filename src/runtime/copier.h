#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <memory>
#include <mutex>
#include <vector>

#include "device/pinned.h"
#include "device/stream.h"
#include "runtime/engine.h"
#include "runtime/worker.h"

namespace tempra::runtime {

/// A host array, and its counterpart on the device.
struct Transfer {
  char* host;
  tempra_buffer device;
  uint64_t size;
};

/// Copies host arrays on a stream of its own, for one thread at a time. Pageable memory goes in
/// chunks through pinned memory, which a few threads fill or empty while the device moves others.
/// After a failure no copy is in flight.
class Copier {
 public:
  Copier(const Engine& engine, bool pins);

  /// The arrays must live until `done` is complete.
  void upload(const std::vector<Transfer>& transfers, device::Event& done);
  /// Waits until the arrays are written.
  void download(const std::vector<Transfer>& transfers);

 private:
  /// A thread's pinned memory: two chunks that take turns, and the last copy of each.
  struct Stage {
    Stage(device::Device& device, const std::shared_ptr<device::Account>& account);

    device::PinnedMemory memory;
    std::array<device::Event, 2> copied;
    size_t turn = 0;
    Worker helper;  // The first stage is the caller's, so its helper never starts.
  };

  void transfer(const std::vector<Transfer>& transfers, bool up);
  size_t add_stages(size_t wanted);
  void share_out(size_t threads, bool up);
  const Transfer* take_piece();
  void fill(Stage& stage);
  void empty(Stage& stage);

  const bool pins_;
  bool refused_ = false;  // No more pinned memory is to be had.
  const size_t most_threads_;
  const std::shared_ptr<device::Account> account_;
  std::mutex mutex_;  // Guards the stream while helpers work.
  device::Stream stream_;
  std::vector<Transfer> pieces_;
  std::atomic<size_t> next_piece_ = 0;
  std::deque<Stage> stages_;
};

}  // namespace tempra::runtime
