// Which launches of a captured graph run side by side.
#pragma once

#include <optional>
#include <vector>

namespace tempra::runtime {

/// What a wait between lanes costs: the launch after it cannot overlap its start with the end of
/// the one before.
constexpr double kLaneEdgeMicroseconds = 2;
/// A longer launch is taken to fill the device, and runs alone.
constexpr double kLongestForkedMicroseconds = 12;
/// A stretch of branches stays on one lane unless it is predicted to gain this much.
constexpr double kLeastGainMicroseconds = 1.5;
/// Launches that lie this far apart never overlap, which bounds what lanes add to the arena.
constexpr int kLaneReach = 16;

struct Task {
  std::vector<int> after;  ///< The earlier tasks whose results it reads.
  std::optional<double> time_us;
  bool any_lane = true;  ///< Otherwise it keeps to lane 0.
};

struct Placement {
  int lane = 0;
  std::vector<int> waits;  ///< Tasks on other lanes.
  bool awaited = false;
  /// The last task that may run before this one has ended, or else this one.
  int horizon = 0;
};

/// Each lane takes its tasks in their given order. The result depends on the arguments alone.
std::vector<Placement> place_on_lanes(const std::vector<Task>& tasks, int lanes);

}  // namespace tempra::runtime
