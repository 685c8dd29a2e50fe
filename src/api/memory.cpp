#include "tempra/memory.hpp"

#include <malloc.h>

#include "device/registry.h"
#include "engine.h"
#include "settings.h"

namespace tempra {

void api::give_back(device::Device& device) {
  device.allocator().trim_all();
  if (device.shares_host_memory()) malloc_trim(0);
}

MemoryStats memory_stats(const Device& id) {
  api::refresh_settings();
  device::Device& device = device::find_device(id);
  DeviceInfo info = device.describe();
  MemoryStats result = device.is_open() ? device.allocator().statistics() : MemoryStats();
  result.limit = info.memory_limit;
  if (!info.memory_free) return result;
  uint64_t known = *info.memory_free;
  for (device::Device* other : device::open_devices()) {
    if (other->is_one_with(device)) known += other->allocator().statistics().reserved;
  }
  result.external = info.memory_total - std::min(info.memory_total, known);
  return result;
}

MemoryStats memory_stats() {
  api::refresh_settings();
  return device::Allocator::total(false);
}

void trim() {
  api::guarded([] {
    Engine::Impl::trim_all();
    for (device::Device* device : device::open_devices()) api::give_back(*device);
  });
}

}  // namespace tempra
