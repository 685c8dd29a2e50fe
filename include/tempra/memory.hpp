// What Tempra holds on its devices. docs/memory.md describes it.
#pragma once

#include <cstdint>
#include <optional>

#include "tempra/export.h"
#include "tempra/tensor.hpp"

namespace tempra {

/// In bytes, but for `count`. The peak, the largest and the count are since the last `trim`.
struct MemoryStats {
  uint64_t in_use = 0;
  uint64_t peak = 0;
  uint64_t reserved = 0;  ///< Taken from the device, in use or not.
  uint64_t count = 0;     ///< Of allocations.
  uint64_t largest = 0;
  std::optional<uint64_t> limit;
  /// What the driver, libraries and other processes hold, where the device tells.
  std::optional<uint64_t> external;
};

TEMPRA_API MemoryStats memory_stats(const Device& device);
/// Of all devices but the host together.
TEMPRA_API MemoryStats memory_stats();

/// Trims every engine, and gives the devices back all that is not in use.
TEMPRA_API void trim();

}  // namespace tempra
