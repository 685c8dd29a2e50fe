#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "tempra/plugin.h"

namespace tempra::device {

/// The unused parts of a pool's blocks: best fit, with coalescing.
class Gaps {
 public:
  struct Block {
    void* handle;
    uint64_t size;
  };

  void add_block(Block block);
  /// The largest first.
  std::vector<Block> unused_blocks() const;
  /// For one that is unused.
  void remove_block(Block block);

  std::optional<tempra_buffer> take(uint64_t size);
  void give_back(tempra_buffer buffer, uint64_t size);

 private:
  using Place = std::pair<uintptr_t, uint64_t>;  // A block's handle, and an offset in it.

  void add(Place place, uint64_t size);
  void remove(Place place);

  std::map<uintptr_t, uint64_t> blocks_;
  std::map<Place, uint64_t> gaps_;
  std::set<std::pair<uint64_t, Place>> by_size_;
};

}  // namespace tempra::device
