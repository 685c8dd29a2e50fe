#include "runtime/arena.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"

namespace tempra::runtime {
namespace {

struct Span {
  uint64_t begin;
  uint64_t end;
};

/// Adds to spans that are sorted and apart, and keeps them so.
void unite(std::vector<Span>& spans, Span added) {
  auto from = std::partition_point(spans.begin(), spans.end(),
                                   [&](const Span& span) { return span.end < added.begin; });
  auto to = from;
  for (; to != spans.end() && to->begin <= added.end; ++to) {
    added = {std::min(added.begin, to->begin), std::max(added.end, to->end)};
  }
  spans.insert(spans.erase(from, to), added);
}

/// Which bytes are taken when: a segment tree over the launches. It merges neighbours, so a
/// question costs little even where thousands of buffers are alive.
class Occupancy {
 public:
  /// Two buffers meet exactly if one starts within the other, so later launches do not matter.
  explicit Occupancy(const std::vector<Lifetime>& lifetimes) {
    for (const Lifetime& lifetime : lifetimes) {
      root_.first = std::min(root_.first, lifetime.first);
      root_.last = std::max(root_.last, lifetime.first);
    }
    nodes_.resize(2 * static_cast<size_t>(root_.last - root_.first) + 1);
  }

  void take(Lifetime lifetime, Span span) {
    visit(root_, lifetime, [&](Node& node, bool covered) {
      unite(node.sometime, span);
      if (covered) unite(node.throughout, span);
    });
  }

  /// By their starts. They may overlap.
  std::vector<Span> taken(Lifetime lifetime) {
    std::vector<Span> spans;
    visit(root_, lifetime, [&](const Node& node, bool covered) {
      const std::vector<Span>& found = covered ? node.sometime : node.throughout;
      spans.insert(spans.end(), found.begin(), found.end());
    });
    std::sort(spans.begin(), spans.end(), [](Span a, Span b) { return a.begin < b.begin; });
    return spans;
  }

 private:
  struct Node {
    std::vector<Span> throughout;
    std::vector<Span> sometime;
  };
  struct Range {
    size_t node = 0;  ///< In preorder.
    int first = 0;
    int last = 0;
  };

  template <typename Visitor>
  void visit(Range range, Lifetime lifetime, const Visitor& visitor) {
    if (lifetime.last < range.first || range.last < lifetime.first) return;
    bool covered = lifetime.first <= range.first && range.last <= lifetime.last;
    visitor(nodes_[range.node], covered);
    if (covered) return;
    int middle = std::midpoint(range.first, range.last);
    size_t right = range.node + 2 * static_cast<size_t>(middle - range.first + 1);
    visit({range.node + 1, range.first, middle}, lifetime, visitor);
    visit({right, middle + 1, range.last}, lifetime, visitor);
  }

  Range root_;
  std::vector<Node> nodes_;
};

}  // namespace

// Largest first, each into the smallest gap that holds it.
ArenaPlan plan_arena(std::vector<Lifetime> lifetimes, std::vector<uint64_t> sizes) {
  for (size_t i = lifetimes.size(); i-- > 0;) {
    if (lifetimes[i].inherits >= 0) lifetimes[lifetimes[i].inherits].last = lifetimes[i].last;
  }
  std::vector<size_t> order(sizes.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](size_t a, size_t b) { return sizes[a] > sizes[b]; });
  Occupancy occupancy(lifetimes);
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
    for (const Span& other : occupancy.taken(lifetime)) {
      if (other.begin >= top + size && other.begin - top < best_gap) {
        best = top;
        best_gap = other.begin - top;
      }
      top = std::max(top, other.end);
    }
    if (best_gap == UINT64_MAX) best = top;
    occupancy.take(lifetime, {best, best + size});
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
