#include "device/pinned.h"

#include "device/registry.h"

namespace tempra::device {

PinnedMemory::PinnedMemory(Device& device, uint64_t size, const std::shared_ptr<Account>& account)
    : device_(device),
      counted_(
          find_device(tempra::Device{}).allocator().borrow(nullptr, size, account, "staging")) {
  device.check(device.api().allocate_pinned(device.handle(), size, &address_));
}

PinnedMemory::~PinnedMemory() { device_.api().release_pinned(device_.handle(), address_); }

}  // namespace tempra::device
