#pragma once

#include <cstdint>
#include <vector>

namespace tempra::runtime {

/// A buffer that is needed from one launch to another, both included.
struct Lifetime {
  int first = 0;
  int last = 0;
  int inherits = -1;  ///< An earlier buffer of its size, whose place it takes as that one ends.
};

struct ArenaPlan {
  std::vector<uint64_t> sizes;
  std::vector<uint64_t> offsets;
  std::vector<bool> inherited;
  uint64_t total = 0;
};

/// Places buffers so that those alive together lie apart. Each offset is a sum of sizes, so it is
/// aligned as they all are.
ArenaPlan plan_arena(std::vector<Lifetime> lifetimes, std::vector<uint64_t> sizes);

}  // namespace tempra::runtime
