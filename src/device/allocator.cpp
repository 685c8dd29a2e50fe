#include "device/allocator.h"

#include <algorithm>
#include <vector>

#include "base/error.h"
#include "base/settings.h"
#include "device/device.h"

namespace tempra::device {
namespace {

constexpr uint64_t kMiB = uint64_t{1} << 20;
constexpr uint64_t kLeastChunk = 8 * kMiB;

}  // namespace

std::string bytes_text(uint64_t bytes) {
  if (bytes < 1024) return fmt::format("{} bytes", bytes);
  constexpr const char* kUnits[] = {"KiB", "MiB", "GiB", "TiB"};
  size_t unit = 0;
  double value = static_cast<double>(bytes) / 1024;
  for (; value >= 1024 && unit + 1 < std::size(kUnits); ++unit) value /= 1024;
  return fmt::format("{:.1f} {}", value, kUnits[unit]);
}

uint64_t memory_limit(bool host, uint64_t total, uint64_t free) {
  const char* cap_name = host ? "max_host_bytes" : "max_device_bytes";
  auto cap = static_cast<uint64_t>(config::integer(cap_name));
  auto share = static_cast<uint64_t>(config::real("memory_fraction") * static_cast<double>(total));
  if (cap == 0 && config::real("memory_fraction") == 0) {
    uint64_t reserve = free < 2048 * kMiB ? 225 * kMiB : std::max(300 * kMiB, free / 100 * 6);
    if (!config::text("memory_reserve").empty()) reserve = config::integer("memory_reserve");
    return free - std::min(free, reserve);
  }
  bool capped = cap != 0 && (share == 0 || cap < share);
  uint64_t limit = capped ? cap : share;
  if (limit > free) {
    fail(ErrorCode::invalid_argument, "{} asks for {}, but only {} is free; lower it",
         capped ? cap_name : "memory_fraction", bytes_text(limit), bytes_text(free));
  }
  return limit;
}

Allocation::~Allocation() {
  if (fields_.allocator != nullptr) fields_.allocator->release(fields_);
}

uint64_t Allocator::limit() const {
  return memory_limit(device_.shares_host_memory(), device_.info().memory_total, free_at_start_);
}

Allocator::Statistics Allocator::statistics() const {
  std::lock_guard lock(mutex_);
  return statistics_;
}

void Allocator::refuse(const Allocation::Fields& request, const std::string& reason) const {
  std::vector<std::pair<uint64_t, std::string>> holders;
  for (const auto& [who, bytes] : holders_) {
    holders.emplace_back(
        bytes, fmt::format("{} for the {} of {}", bytes_text(bytes), who.second, who.first->name));
  }
  std::sort(holders.rbegin(), holders.rend());
  holders.resize(std::min<size_t>(holders.size(), 8));
  fail(ErrorCode::out_of_memory,
       "{} is out of memory: {} asked for {} for its {}, but {}. Held: {}", device_.id().id(),
       request.account->name, bytes_text(request.size), request.purpose, reason,
       holders.empty() ? "nothing"
                       : join(holders, ", ", [](const auto& holder) { return holder.second; }));
}

void Allocator::admit(const Allocation::Fields& request, uint64_t limit) const {
  const Account& account = *request.account;
  if (account.limit != 0 && request.size > account.limit - account.held) {
    refuse(request, fmt::format("its memory limit is {}", bytes_text(account.limit)));
  }
  if (request.size > limit - std::min(limit, statistics_.in_use)) {
    refuse(request, fmt::format("the device's limit is {}", bytes_text(limit)));
  }
}

Allocation Allocator::record(Allocation::Fields fields) {
  holders_[{fields.account.get(), fields.purpose}] += fields.size;
  fields.account->held += fields.size;
  statistics_.in_use += fields.size;
  statistics_.peak = std::max(statistics_.peak, statistics_.in_use);
  statistics_.largest = std::max(statistics_.largest, fields.size);
  ++statistics_.count;
  Allocation allocation;
  allocation.fields_ = std::move(fields);
  return allocation;
}

/// Takes `size` from the device, or no more than the request where memory is short.
void* Allocator::reserve(const Allocation::Fields& request, uint64_t& size, uint64_t limit) {
  auto fits = [&] { return statistics_.reserved + size <= limit; };
  void* handle = nullptr;
  if (!fits() || device_.api().allocate(device_.handle(), size, &handle) != 0) {
    release_unused();
    size = request.size;
    if (!fits()) {
      refuse(request,
             fmt::format("the device's limit of {} has no gap that large", bytes_text(limit)));
    }
    int status = device_.api().allocate(device_.handle(), size, &handle);
    if (status == static_cast<int>(ErrorCode::out_of_memory)) {
      refuse(request, fmt::format("the device has no room, within its limit of {} ({})",
                                  bytes_text(limit), device_.api().last_error()));
    }
    device_.check(status);
  }
  statistics_.reserved += size;
  return handle;
}

Allocation Allocator::allocate(uint64_t size, const std::shared_ptr<Account>& account,
                               std::string_view purpose) {
  bool plain = config::text("allocator") == "plain";
  size = std::clamp<uint64_t>(size, 1, INT64_MAX);
  Allocation::Fields fields{this,    account,
                            purpose, plain ? Allocation::Kind::plain : Allocation::Kind::pooled,
                            {},      plain ? size : device_.aligned(size)};
  uint64_t most = limit();
  std::lock_guard lock(mutex_);
  admit(fields, most);
  if (plain) {
    fields.buffer.handle = reserve(fields, size, most);
    return record(std::move(fields));
  }
  auto best = gaps_by_size_.lower_bound({fields.size, {}});
  if (best == gaps_by_size_.end()) {
    uint64_t chunk = std::max(fields.size, kLeastChunk);
    auto handle = reinterpret_cast<uintptr_t>(reserve(fields, chunk, most));
    chunks_[handle] = chunk;
    add_gap({handle, 0}, chunk);
    best = gaps_by_size_.lower_bound({fields.size, {}});
  }
  auto [room, place] = *best;
  remove_gap(place);
  if (room > fields.size) add_gap({place.first, place.second + fields.size}, room - fields.size);
  fields.buffer = {reinterpret_cast<void*>(place.first), place.second};
  return record(std::move(fields));
}

Allocation Allocator::borrow(void* address, uint64_t size, const std::shared_ptr<Account>& account,
                             std::string_view purpose) {
  Allocation::Fields fields{this,         account,
                            purpose,      Allocation::Kind::borrowed,
                            {address, 0}, std::max<uint64_t>(size, 1)};
  uint64_t most = limit();
  std::lock_guard lock(mutex_);
  admit(fields, most);
  if (statistics_.reserved + fields.size > most) release_unused();
  statistics_.reserved += fields.size;
  return record(std::move(fields));
}

void Allocator::add_gap(Place place, uint64_t size) {
  gaps_[place] = size;
  gaps_by_size_.emplace(size, place);
}

void Allocator::remove_gap(Place place) {
  gaps_by_size_.erase({gaps_.at(place), place});
  gaps_.erase(place);
}

void Allocator::release(const Allocation::Fields& fields) {
  std::lock_guard lock(mutex_);
  auto holder = holders_.find({fields.account.get(), fields.purpose});
  if ((holder->second -= fields.size) == 0) holders_.erase(holder);
  fields.account->held -= fields.size;
  statistics_.in_use -= fields.size;
  if (fields.kind != Allocation::Kind::pooled) {
    if (fields.kind == Allocation::Kind::plain) {
      device_.api().release(device_.handle(), fields.buffer.handle);
    }
    statistics_.reserved -= fields.size;
    return;
  }
  Place place{reinterpret_cast<uintptr_t>(fields.buffer.handle), fields.buffer.offset};
  uint64_t size = fields.size;
  if (auto after = gaps_.find({place.first, place.second + size}); after != gaps_.end()) {
    size += after->second;
    remove_gap(after->first);
  }
  if (auto next = gaps_.lower_bound(place); next != gaps_.begin()) {
    auto [before, length] = *std::prev(next);
    if (Place{before.first, before.second + length} == place) {
      remove_gap(before);
      place = before;
      size += length;
    }
  }
  add_gap(place, size);
}

void Allocator::release_unused() {
  std::erase_if(chunks_, [&](const auto& chunk) {
    auto gap = gaps_.find({chunk.first, 0});
    if (gap == gaps_.end() || gap->second != chunk.second) return false;
    remove_gap(gap->first);
    device_.api().release(device_.handle(), reinterpret_cast<void*>(chunk.first));
    statistics_.reserved -= chunk.second;
    return true;
  });
}

void Allocator::trim() {
  std::lock_guard lock(mutex_);
  release_unused();
}

}  // namespace tempra::device
