#include "runtime/arena.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"

namespace tempra::runtime {

// Largest first, each into the smallest gap that holds it.
ArenaPlan plan_arena(std::vector<Lifetime> lifetimes, std::vector<uint64_t> sizes) {
  for (size_t i = lifetimes.size(); i-- > 0;) {
    if (lifetimes[i].inherits >= 0) lifetimes[lifetimes[i].inherits].last = lifetimes[i].last;
  }
  std::vector<size_t> order(sizes.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](size_t a, size_t b) { return sizes[a] > sizes[b]; });
  struct Placed {
    uint64_t begin;
    uint64_t end;
    Lifetime lifetime;
  };
  std::vector<Placed> placed;  // By offset.
  ArenaPlan plan{{}, std::vector<uint64_t>(sizes.size())};
  for (size_t index : order) {
    uint64_t size = sizes[index];
    if (size == 0) break;
    if (size > INT64_MAX - plan.total) fail(ErrorCode::out_of_memory, "the arena passes 64 bits");
    Lifetime lifetime = lifetimes[index];
    if (lifetime.inherits >= 0) continue;
    uint64_t top = 0;
    uint64_t best = 0;
    uint64_t best_gap = UINT64_MAX;
    for (const Placed& other : placed) {
      if (other.lifetime.last < lifetime.first || lifetime.last < other.lifetime.first) continue;
      if (other.begin >= top + size && other.begin - top < best_gap) {
        best = top;
        best_gap = other.begin - top;
      }
      top = std::max(top, other.end);
    }
    if (best_gap == UINT64_MAX) best = top;
    auto next = std::partition_point(placed.begin(), placed.end(),
                                     [&](const Placed& other) { return other.begin <= best; });
    placed.insert(next, {best, best + size, lifetime});
    plan.offsets[index] = best;
    plan.total = std::max(plan.total, best + size);
  }
  for (size_t i = 0; i < lifetimes.size(); ++i) {
    plan.inherited.push_back(lifetimes[i].inherits >= 0);
    if (plan.inherited[i]) plan.offsets[i] = plan.offsets[lifetimes[i].inherits];
  }
  plan.sizes = std::move(sizes);
  return plan;
}

}  // namespace tempra::runtime
