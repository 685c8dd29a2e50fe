#include "runtime/lanes.h"

#include <algorithm>
#include <set>

namespace tempra::runtime {
namespace {

/// List scheduling on a model of the device. Tasks are placed in order, and may be taken back.
class Schedule {
 public:
  Schedule(const std::vector<Task>& tasks, int lanes) : tasks_(tasks), lanes_(lanes) {}

  /// Places the tasks from `begin`, anew if they have been, and gives the time when all have ended.
  /// If the last one `joins` the others, it stays on lane 0.
  double place(int begin, int end, bool joins, int lanes) {
    placed_.resize(begin);
    for (int task = begin; task < end; ++task) {
      Entry best = entry(task, 0);
      bool free = tasks_[task].any_lane && !fills_device(task) && !(joins && task == end - 1);
      for (int lane = 1; free && lane < lanes; ++lane) {
        Entry other = entry(task, lane);
        if (other.cost < best.cost) best = std::move(other);
      }
      placed_.push_back(std::move(best));
    }
    double time = 0;
    for (int lane = 0; lane < lanes_; ++lane) {
      int last = placed_.back().tails[lane];
      if (last >= 0)
        time = std::max(time, placed_[last].end + (lane > 0 ? kLaneEdgeMicroseconds : 0));
    }
    return time;
  }

  std::vector<Placement> finish() const {
    auto count = static_cast<int>(placed_.size());
    std::vector<Placement> all(count);
    for (int task = 0; task < count; ++task) {
      const Entry& entry = placed_[task];
      all[task] = {entry.lane, entry.waits, false, task};
      for (int other : entry.waits) all[other].awaited = true;
      for (int other = std::max(task - kLaneReach, 0); other < task; ++other) {
        if (entry.seen[placed_[other].lane] < other) all[other].horizon = task;
      }
    }
    return all;
  }

 private:
  struct Entry {
    int lane = 0;
    std::vector<int> waits;
    std::vector<int> seen;   // For each lane, its last task that ends no later than this, or -1.
    std::vector<int> tails;  // For each lane, its last task so far, or -1.
    int last_long = -1;
    double end = 0;
    double cost = 0;  // Its end, with the join that it will need if it opens a branch.
  };

  bool fills_device(int task) const {
    return !tasks_[task].time_us || *tasks_[task].time_us > kLongestForkedMicroseconds;
  }

  /// All that the task must follow, the latest first.
  std::set<int, std::greater<>> predecessors(int task) const {
    std::set<int, std::greater<>> all(tasks_[task].after.begin(), tasks_[task].after.end());
    if (task > 0) all.insert(placed_[task - 1].last_long);
    int fence = fills_device(task) ? task - 1 : task - kLaneReach;
    if (fence >= 0) all.insert(placed_[fence].tails.begin(), placed_[fence].tails.end());
    all.erase(-1);
    return all;
  }

  Entry entry(int task, int lane) const {
    Entry entry{lane, {}, std::vector(lanes_, -1), std::vector(lanes_, -1)};
    if (task > 0) {
      entry.tails = placed_[task - 1].tails;
      entry.last_long = placed_[task - 1].last_long;
    }
    double start = 0;
    auto follow = [&](const Entry& earlier) {
      start = std::max(start, earlier.end);
      for (int i = 0; i < lanes_; ++i) entry.seen[i] = std::max(entry.seen[i], earlier.seen[i]);
    };
    int tail = entry.tails[lane];
    if (tail >= 0) follow(placed_[tail]);
    for (int other : predecessors(task)) {
      if (entry.seen[placed_[other].lane] >= other) continue;
      entry.waits.push_back(other);
      follow(placed_[other]);
    }
    entry.seen[lane] = entry.tails[lane] = task;
    if (fills_device(task)) entry.last_long = task;
    entry.end = start + (entry.waits.empty() ? 0 : kLaneEdgeMicroseconds) +
                tasks_[task].time_us.value_or(kLongestForkedMicroseconds);
    const std::vector<int>& after = tasks_[task].after;
    bool opens = lane > 0 && std::find(after.begin(), after.end(), tail) == after.end();
    entry.cost = entry.end + (opens ? kLaneEdgeMicroseconds : 0);
    return entry;
  }

  const std::vector<Task>& tasks_;
  const int lanes_;
  std::vector<Entry> placed_;
};

}  // namespace

// A task that follows all earlier ones ends a stretch, and each stretch must pay for its own edges.
std::vector<Placement> place_on_lanes(const std::vector<Task>& tasks, int lanes) {
  Schedule schedule(tasks, lanes);
  auto count = static_cast<int>(tasks.size());
  std::set<int> unread;
  for (int begin = 0, task = 0; task < count; ++task) {
    for (int earlier : tasks[task].after) unread.erase(earlier);
    bool joins = unread.empty();
    unread.insert(task);
    if (!joins && task + 1 < count) continue;
    double serial = schedule.place(begin, task + 1, joins, 1);
    if (task > begin &&
        schedule.place(begin, task + 1, joins, lanes) > serial - kLeastGainMicroseconds) {
      schedule.place(begin, task + 1, joins, 1);
    }
    begin = task + 1;
  }
  return schedule.finish();
}

}  // namespace tempra::runtime
