#pragma once

#include <deque>
#include <mutex>
#include <string>
#include <vector>

#include "device/allocator.h"

namespace tempra::device {

/// Freed memory, filled with bytes that are NaN in every float type and -1 as an index.
class Quarantine {
 public:
  explicit Quarantine(Device& device) : device_(device) {}

  /// `what` it was, for a message.
  void add(const Span& span, std::string what);
  /// Gives up the oldest until no more than this is held, and logs each that was written to.
  std::vector<Span> let_go(uint64_t most_kept);

 private:
  Device& device_;
  std::mutex mutex_;
  std::deque<std::pair<Span, std::string>> held_;
  uint64_t bytes_ = 0;
};

}  // namespace tempra::device
