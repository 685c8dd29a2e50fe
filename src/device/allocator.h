#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <string_view>
#include <utility>

#include "tempra/plugin.h"

namespace tempra::device {

class Allocator;
class Device;

/// Someone who holds memory on one device, such as an engine with its contexts.
struct Account {
  std::string name;
  uint64_t limit = 0;  ///< 0 for none of its own.
  uint64_t held = 0;   ///< Guarded by the allocator.
};

/// Device memory. Its owner lets it go only once all work that uses it is complete, which is what
/// makes it safe to hand to any other stream.
class Allocation {
 public:
  Allocation() = default;
  Allocation(Allocation&& other) noexcept : fields_(std::exchange(other.fields_, {})) {}
  Allocation& operator=(Allocation other) noexcept {
    std::swap(fields_, other.fields_);
    return *this;
  }
  ~Allocation();

  tempra_buffer at(uint64_t offset = 0) const {
    return {fields_.buffer.handle, fields_.buffer.offset + offset};
  }
  uint64_t size() const { return fields_.size; }

 private:
  friend class Allocator;
  enum class Kind { pooled, plain, borrowed };
  struct Fields {
    Allocator* allocator = nullptr;
    std::shared_ptr<Account> account;
    std::string_view purpose;
    Kind kind = Kind::pooled;
    tempra_buffer buffer{};
    uint64_t size = 0;
  } fields_;
};

/// "1.5 MiB"
std::string bytes_text(uint64_t bytes);

/// What the settings let all engines hold on a device. A limit above `free` is an error.
uint64_t memory_limit(bool host, uint64_t total, uint64_t free);

/// One device's memory, for all threads: best fit with coalescing, growing on demand.
class Allocator {
 public:
  struct Statistics {
    uint64_t in_use = 0;
    uint64_t peak = 0;
    uint64_t reserved = 0;  ///< Taken from the device, in use or not.
    uint64_t count = 0;     ///< Allocations so far.
    uint64_t largest = 0;
  };

  Allocator(Device& device, uint64_t free) : device_(device), free_at_start_(free) {}

  /// At least one byte, aligned as the device asks. `purpose` is a literal, for error messages.
  Allocation allocate(uint64_t size, const std::shared_ptr<Account>& account,
                      std::string_view purpose);
  /// Counts host memory that is used where it lies against the limits.
  Allocation borrow(void* address, uint64_t size, const std::shared_ptr<Account>& account,
                    std::string_view purpose);
  /// Gives the device back all that is wholly unused.
  void trim();

  uint64_t limit() const;
  Statistics statistics() const;

 private:
  friend class Allocation;
  using Place = std::pair<uintptr_t, uint64_t>;  // A chunk's handle, and an offset in it.

  [[noreturn]] void refuse(const Allocation::Fields& request, const std::string& reason) const;
  void admit(const Allocation::Fields& request, uint64_t limit) const;
  Allocation record(Allocation::Fields fields);
  void* reserve(const Allocation::Fields& request, uint64_t& size, uint64_t limit);
  void add_gap(Place place, uint64_t size);
  void remove_gap(Place place);
  void release_unused();
  void release(const Allocation::Fields& fields);

  Device& device_;
  const uint64_t free_at_start_;
  mutable std::mutex mutex_;
  Statistics statistics_;
  std::map<uintptr_t, uint64_t> chunks_;
  std::map<Place, uint64_t> gaps_;
  std::set<std::pair<uint64_t, Place>> gaps_by_size_;
  std::map<std::pair<const Account*, std::string_view>, uint64_t> holders_;
};

}  // namespace tempra::device
