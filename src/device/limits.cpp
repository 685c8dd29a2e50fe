#include "device/limits.h"

#include <unistd.h>

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/settings.h"

namespace tempra::device {
namespace {

constexpr uint64_t kMiB = uint64_t{1} << 20;

MemorySettings read_settings() {
  auto size = [](const char* name) { return static_cast<uint64_t>(config::integer(name)); };
  return {.host_cap = size("max_host_bytes"),
          .device_cap = size("max_device_bytes"),
          .total_cap = size("max_total_device_bytes"),
          .fraction = config::real("memory_fraction"),
          .reserve = config::integer_if_set("memory_reserve"),
          .plain = config::text("allocator") == "plain",
          .pool_size = size("pool_size"),
          .cache_limit = config::integer_if_set("cache_limit"),
          .managed = config::is_on("cuda_managed"),
          .oversubscribe = config::is_on("cuda_oversubscribe"),
          .prefetch = static_cast<uint64_t>(
              config::integer_if_set("cuda_prefetch_size").value_or(INT64_MAX)),
          .quarantine = config::is_on("quarantine_freed"),
          .trace = config::is_on("trace_allocations")};
}

}  // namespace

std::string bytes_text(uint64_t bytes) {
  if (bytes < 1024) return fmt::format("{} bytes", bytes);
  constexpr const char* kUnits[] = {"KiB", "MiB", "GiB", "TiB"};
  size_t unit = 0;
  double value = static_cast<double>(bytes) / 1024;
  for (; value >= 1024 && unit + 1 < std::size(kUnits); ++unit) value /= 1024;
  return fmt::format("{:.1f} {}", value, kUnits[unit]);
}

const MemorySettings& MemorySettings::get() {
  thread_local MemorySettings settings;
  thread_local uint64_t seen = 0;
  if (uint64_t now = config::generation(); std::exchange(seen, now) != now)
    settings = read_settings();
  return settings;
}

uint64_t memory_limit(const Capacity& capacity) {
  const MemorySettings& settings = MemorySettings::get();
  uint64_t free = capacity.free;
  // Managed memory that does not fit lies on the host.
  if (capacity.manages && settings.managed && settings.oversubscribe) {
    free += static_cast<uint64_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  }
  std::optional<std::pair<uint64_t, const char*>> least;
  auto consider = [&](bool given, uint64_t bytes, const char* name) {
    if (given && (!least || bytes < least->first)) least = {bytes, name};
  };
  uint64_t cap = capacity.host ? settings.host_cap : settings.device_cap;
  consider(cap != 0, cap, capacity.host ? "max_host_bytes" : "max_device_bytes");
  consider(settings.fraction != 0,
           static_cast<uint64_t>(settings.fraction * static_cast<double>(capacity.total)),
           "memory_fraction");
  consider(capacity.share != 0, capacity.share, "virtual_devices");
  if (!least) {
    uint64_t usual = free < 2048 * kMiB ? 225 * kMiB : std::max(300 * kMiB, free / 100 * 6);
    return free - std::min(free, settings.reserve.value_or(usual));
  }
  if (least->first > free) {
    fail(ErrorCode::invalid_argument, "{} asks for {}, but only {} is free; lower it",
         least->second, bytes_text(least->first), bytes_text(free));
  }
  return least->first;
}

}  // namespace tempra::device
