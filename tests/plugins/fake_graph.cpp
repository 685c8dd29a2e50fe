#include "fake_graph.h"

#include <algorithm>

#include "base/error.h"

namespace tempra::fake {
namespace {

bool clash(const Graph::Access& a, const Graph::Access& b) {
  return (a.writes || b.writes) &&
         std::max(a.start, b.start) < std::min(a.start + a.size, b.start + b.size);
}

}  // namespace

void Graph::add(Work work, std::vector<Access> accesses) {
  Lane& here = lanes_.at(lane);
  for (size_t i = 0; i < nodes_.size(); ++i) {
    const std::vector<Access>& others = nodes_[i].accesses;
    if (!here.end.contains(i) &&
        std::find_first_of(accesses.begin(), accesses.end(), others.begin(), others.end(), clash) !=
            accesses.end()) {
      fail(ErrorCode::device, "launch {} races with launch {}", nodes_.size(), i);
    }
  }
  nodes_.push_back({std::move(work), std::move(accesses), here.end});
  here.end.insert(nodes_.size() - 1);
  here.follows_work = true;
}

void Graph::follow(const Mark& mark) {
  lanes_.at(lane).end.insert(mark.begin(), mark.end());
  lanes_.at(lane).follows_work = false;
}

std::vector<Work> Graph::replay() const {
  std::vector<Work> order;
  Mark done;
  auto ready = [&](size_t i) {
    const Mark& after = nodes_[i].after;
    return !done.contains(i) && after.size() <= done.size() &&
           std::includes(done.begin(), done.end(), after.begin(), after.end());
  };
  while (order.size() < nodes_.size()) {
    size_t latest = lanes_.size() == 1 ? order.size() : nodes_.size() - 1;
    while (lanes_.size() > 1 && !ready(latest)) --latest;
    done.insert(latest);
    order.push_back(nodes_[latest].work);
  }
  return order;
}

}  // namespace tempra::fake
