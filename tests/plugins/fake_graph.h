#pragma once

#include <functional>
#include <set>
#include <vector>

#include "sdk/backend.h"

namespace tempra::fake {

using Work = std::function<void()>;

/// Captured work, with no more order than its lanes and events give it.
class Graph : public sdk::CapturedGraph {
 public:
  struct Access {
    const char* start;
    uint64_t size;
    bool writes;
  };
  /// The work that is complete at some place on a lane.
  using Mark = std::set<size_t>;

  explicit Graph(uint32_t lanes) : lanes_(lanes) {}

  /// Fails if the work races with any before it.
  void add(Work work, std::vector<Access> accesses);
  Mark mark() const { return lanes_.at(lane).end; }
  void follow(const Mark& mark);
  /// Whether the last thing on the lane is work, and not its start or a wait.
  bool follows_work() const { return lanes_.at(lane).follows_work; }
  /// In the allowed order that is furthest from the one that it was given in.
  std::vector<Work> replay() const;

  uint32_t lane = 0;

 private:
  struct Node {
    Work work;
    std::vector<Access> accesses;
    Mark after;
  };
  struct Lane {
    Mark end;
    bool follows_work = false;
  };

  std::vector<Node> nodes_;
  std::vector<Lane> lanes_;
};

}  // namespace tempra::fake
