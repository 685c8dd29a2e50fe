// What the settings let engines hold.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace tempra::device {

/// "1.5 MiB"
std::string bytes_text(uint64_t bytes);

struct MemorySettings {
  /// As they are now. It is cheap while no setting changes.
  static const MemorySettings& get();

  uint64_t host_cap = 0;
  uint64_t device_cap = 0;
  uint64_t total_cap = 0;
  double fraction = 0;
  std::optional<uint64_t> reserve;
  bool plain = false;
  uint64_t pool_size = 0;
  std::optional<uint64_t> cache_limit;
  bool managed = false;
  bool oversubscribe = false;
  uint64_t prefetch = 0;
  bool quarantine = false;
  bool trace = false;
};

struct Capacity {
  bool host = false;
  uint64_t total = 0;
  uint64_t free = 0;
  uint64_t share = 0;    ///< Of a virtual device; else 0.
  bool manages = false;  ///< Whether it has managed memory.
};

/// What all engines may hold on a device. A limit above what is free is an error.
uint64_t memory_limit(const Capacity& capacity);

}  // namespace tempra::device
