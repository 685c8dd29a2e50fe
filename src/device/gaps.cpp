#include "device/gaps.h"

#include <algorithm>

namespace tempra::device {

void Gaps::add(Place place, uint64_t size) {
  gaps_[place] = size;
  by_size_.emplace(size, place);
}

void Gaps::remove(Place place) {
  by_size_.erase({gaps_.at(place), place});
  gaps_.erase(place);
}

void Gaps::add_block(Block block) {
  blocks_[reinterpret_cast<uintptr_t>(block.handle)] = block.size;
  give_back({block.handle, 0}, block.size);
}

std::vector<Gaps::Block> Gaps::unused_blocks() const {
  std::vector<Block> unused;
  for (auto [handle, size] : blocks_) {
    auto gap = gaps_.find({handle, 0});
    if (gap != gaps_.end() && gap->second == size)
      unused.push_back({reinterpret_cast<void*>(handle), size});
  }
  std::ranges::stable_sort(unused, std::greater(), &Block::size);
  return unused;
}

void Gaps::remove_block(Block block) {
  auto handle = reinterpret_cast<uintptr_t>(block.handle);
  remove({handle, 0});
  blocks_.erase(handle);
}

std::optional<tempra_buffer> Gaps::take(uint64_t size) {
  auto best = by_size_.lower_bound({size, {}});
  if (best == by_size_.end()) return std::nullopt;
  auto [room, place] = *best;
  remove(place);
  if (room > size) add({place.first, place.second + size}, room - size);
  return tempra_buffer{reinterpret_cast<void*>(place.first), place.second};
}

void Gaps::give_back(tempra_buffer buffer, uint64_t size) {
  Place place{reinterpret_cast<uintptr_t>(buffer.handle), buffer.offset};
  if (auto after = gaps_.find({place.first, place.second + size}); after != gaps_.end()) {
    size += after->second;
    remove(after->first);
  }
  if (auto next = gaps_.lower_bound(place); next != gaps_.begin()) {
    auto [before, length] = *std::prev(next);
    if (Place{before.first, before.second + length} == place) {
      remove(before);
      place = before;
      size += length;
    }
  }
  add(place, size);
}

}  // namespace tempra::device
