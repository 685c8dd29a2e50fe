#include "device/pinned.h"

#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <climits>

#include "device/registry.h"

namespace tempra::device {
namespace {

/// While it lives, the pages that this thread takes come from one NUMA node, as far as they can.
class PreferredNode {
 public:
  explicit PreferredNode(int node) {
    Nodes wanted{};
    if (node >= kMostNodes) return;
    wanted[node / kWordBits] = 1UL << node % kWordBits;
    // A container may forbid these calls, and the pages then lie where they fall.
    changed_ = syscall(SYS_get_mempolicy, &mode_, nodes_.data(), kMostNodes, nullptr, 0) == 0 &&
               syscall(SYS_set_mempolicy, MPOL_PREFERRED, wanted.data(), kMostNodes + 1) == 0;
  }
  PreferredNode(const PreferredNode&) = delete;
  PreferredNode& operator=(const PreferredNode&) = delete;
  ~PreferredNode() {
    if (changed_) syscall(SYS_set_mempolicy, mode_, nodes_.data(), kMostNodes + 1);
  }

 private:
  static constexpr int kMostNodes = 1024;
  static constexpr int kWordBits = sizeof(long) * CHAR_BIT;
  using Nodes = std::array<unsigned long, kMostNodes / kWordBits>;

  int mode_ = MPOL_DEFAULT;
  Nodes nodes_{};
  bool changed_ = false;
};

}  // namespace

PinnedMemory::PinnedMemory(Device& device, uint64_t size, const std::shared_ptr<Account>& account)
    : device_(device),
      counted_(host_device().allocator().borrow(nullptr, size, account, "staging")) {
  PreferredNode node(device.numa_node());
  device.check(device.api().allocate_pinned(device.handle(), size, &address_));
}

PinnedMemory::~PinnedMemory() { device_.api().release_pinned(device_.handle(), address_); }

}  // namespace tempra::device
