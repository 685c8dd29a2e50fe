#pragma once

#include <memory>

#include "device/device.h"

namespace tempra::device {

/// Host memory that a device copies at full speed, on its NUMA node. It counts against the host's
/// limit.
class PinnedMemory {
 public:
  /// The device must be one that `pins`. The account is one on the host.
  PinnedMemory(Device& device, uint64_t size, const std::shared_ptr<Account>& account);
  PinnedMemory(const PinnedMemory&) = delete;
  PinnedMemory& operator=(const PinnedMemory&) = delete;
  ~PinnedMemory();

  char* data() const { return static_cast<char*>(address_); }

 private:
  Device& device_;
  Allocation counted_;
  void* address_ = nullptr;
};

}  // namespace tempra::device
