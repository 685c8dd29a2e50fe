#pragma once

#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

#include "base/error.h"
#include "fake.h"

namespace tempra::fake {

/// Live allocations. Work that strays outside them, or outlives them, fails.
class Memory {
 public:
  explicit Memory(bool addresses) : mask_(addresses ? 0 : uintptr_t{1} << 62) {}

  void* allocate(uint64_t size) {
    if (size > uint64_t{1} << 32) fail(ErrorCode::out_of_memory, "the fake is full");
    ++tempra_fake_state()->counts.allocations;
    auto* data = static_cast<char*>(std::aligned_alloc(256, (size + 255) / 256 * 256));
    std::memset(data, 0xff, size);
    std::lock_guard lock(mutex_);
    live_[data] = size;
    return reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(data) ^ mask_);
  }

  void release(void* handle) {
    std::lock_guard lock(mutex_);
    live_.erase(start({handle, 0}));
    std::free(start({handle, 0}));
  }

  char* at(tempra_buffer buffer, uint64_t size) {
    char* data = start(buffer);
    if (is_pinned(data, size)) return data;
    std::lock_guard lock(mutex_);
    auto block = live_.upper_bound(data);
    if (size > 0 && (block-- == live_.begin() || data + size > block->first + block->second)) {
      fail(ErrorCode::device, "{} bytes lie outside the device's memory", size);
    }
    return data;
  }

  uint64_t used() {
    std::lock_guard lock(mutex_);
    uint64_t bytes = 0;
    for (const auto& block : live_) bytes += block.second;
    return bytes;
  }

  void* pin(uint64_t size) {
    if (const auto& hook = tempra_fake_state()->on_pin) hook();
    auto* data = static_cast<char*>(std::malloc(size));
    tempra_fake_state()->counts.pinned_bytes += static_cast<int>(size);
    std::lock_guard lock(mutex_);
    pinned_[data] = size;
    return data;
  }

  void unpin(void* address) {
    std::lock_guard lock(mutex_);
    pinned_.erase(static_cast<char*>(address));
    std::free(address);
  }

  bool is_pinned(const void* address, uint64_t size) {
    const auto* data = static_cast<const char*>(address);
    std::lock_guard lock(mutex_);
    auto block = pinned_.upper_bound(data);
    if (block == pinned_.begin()) return false;
    --block;
    return data + size <= block->first + block->second;
  }

 private:
  char* start(tempra_buffer buffer) const {
    return reinterpret_cast<char*>(reinterpret_cast<uintptr_t>(buffer.handle) ^ mask_) +
           buffer.offset;
  }

  uintptr_t mask_;
  std::mutex mutex_;
  std::map<char*, uint64_t> live_;
  std::map<const char*, uint64_t> pinned_;
};

}  // namespace tempra::fake
