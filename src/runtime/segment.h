#pragma once

#include <functional>
#include <list>
#include <map>
#include <optional>
#include <vector>

#include "runtime/frame.h"
#include "runtime/lanes.h"
#include "runtime/request.h"

namespace tempra::runtime {

/// Stands in for a layer's launch, and calls `launch` as often as it likes.
using Interceptor = std::function<void(int layer, const Sizes& sizes,
                                       const std::function<void(bool follows)>& launch)>;

/// Runs one segment for one context, and keeps what it works out for each set of sizes.
class SegmentRunner {
 public:
  SegmentRunner(Frame& frame, const Segment& segment);

  /// The arena that it needs at its profile's largest sizes, or at the typical ones if it has no
  /// range. No smaller sizes need more after this.
  uint64_t planned_arena();
  /// The arena that it needs at these sizes; 0 if the model refuses them.
  uint64_t arena_at(const ir::Ints& symbols);
  /// Fails unless the model takes these sizes.
  void check(const Sizes& sizes) { state_for(sizes); }
  void run(const Sizes& sizes, const Interceptor& interceptor);
  /// Drops all that it has worked out. The frame's `recent` must be cleared with it.
  void forget() { states_.clear(); }

 private:
  struct Call {
    int layer;
    const device::Prepared* prepared;
    size_t workspace;  // Its slot.
  };
  /// Calls in a row that are all captured as one graph, or all not.
  struct Batch {
    size_t begin;
    size_t end;
    bool capturable;
    int lanes = 1;
    std::vector<Placement> placements = {};  // For each of its calls, if it has several lanes.
  };
  struct Replay {
    std::vector<tempra_buffer> addresses;
    std::vector<std::optional<device::CapturedGraph>> graphs;  // One for each batch.
    std::vector<tracking::Life> lives = {};
  };
  struct State {
    std::map<std::pair<int, ir::Ints>, device::Prepared> prepared;
    std::vector<Call> calls;
    std::vector<Batch> batches;
    std::vector<uint64_t> result_sizes;
    ArenaPlan arena;
    std::vector<device::Allocation> separate;  // In place of the arena, for the plain allocator.
    std::list<Replay> replays;                 // The latest first.
    bool checked = false;
    std::optional<Frame::Recent::iterator> place;  // None once a caller has captured it.
    tracking::Life life;
  };

  State* find_state(const ir::Ints& symbols);
  State& state_at(const ir::Ints& symbols);
  State& state_for(const Sizes& sizes);
  State make_state(const ir::Ints& symbols);
  void plan_batches(State& state) const;
  void plan_lanes(const State& state, Batch& batch) const;
  std::vector<Lifetime> lifetimes(const State& state) const;
  tempra_buffer slot(const State& state, size_t index) const;
  void reuse_inputs(const State& state, const std::vector<uint64_t>& sizes,
                    std::vector<Lifetime>& lifetimes) const;
  void place_temporaries(const State& state);
  void launch(const State& state, const Call& call, const device::Kernel* previous);
  void launch(const State& state, const Batch& batch);
  std::optional<device::CapturedGraph> capture(const State& state, const Batch& batch);
  Replay* find_replay(State& state);

  Frame& frame_;
  const Segment& segment_;
  const std::string& graph_mode_;
  const bool plain_;
  const int most_lanes_;
  const int64_t most_events_;
  std::map<ir::Ints, State> states_;
  std::optional<ArenaPlan> largest_;
  // Kept so that a run allocates nothing.
  ir::Ints key_;
  std::vector<tempra_buffer> addresses_;
};

}  // namespace tempra::runtime
