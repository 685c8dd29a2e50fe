// A plan, cut into the stretches that the device runs with no help from the host.
#pragma once

#include <vector>

#include "plan/plan.h"
#include "runtime/arena.h"

namespace tempra::runtime {

using plan::ValueId;

/// Launches in a row, all of whose sizes are known before the first. Its values are all roots.
struct Segment {
  std::vector<const plan::Step*> checks;
  std::vector<int> layers;
  std::vector<int> symbols;          ///< All that its checks and layers depend on.
  std::vector<ValueId> temporaries;  ///< Made and last used here: they lie in the arena.
  std::vector<ValueId> results;      ///< Made here and needed later.
  std::vector<ValueId> arguments;    ///< Made earlier. No weights.
  /// Of each temporary, then of each layer's workspace.
  std::vector<Lifetime> lifetimes;
  /// Whether its sizes all follow from inputs that have ranges.
  bool ranged = false;
  int point = 0;
};

/// A segment, and the host step after it unless it ends its block.
struct Stage {
  int segment = 0;
  const plan::Step* host = nullptr;
};

/// What a run needs to know of one of the plan's points.
struct Entry {
  int first_segment = 0;
  int end_segment = 0;
  int first_layer = 0;
  int end_layer = 0;
  /// For each output, whether a layer can write straight into the caller's tensor.
  std::vector<bool> written_in_place;
  /// For each input, the layer that reads it if nothing else does; else -1.
  std::vector<int> sole_readers;
};

struct Profile {
  int index = 0;
  std::vector<int> points;  ///< By their reach.
};

struct Program {
  /// The plan must outlive the program.
  Program(const plan::Model& model, const plan::Plan& plan);

  bool has_host_steps() const { return segments.size() > entries.size(); }

  std::vector<const plan::Step*> layers;  ///< Of all points, as are the segments and the blocks.
  std::vector<Segment> segments;
  std::vector<std::vector<Stage>> blocks;
  /// For each output, whether its shape follows from those of the inputs.
  std::vector<bool> sized_by_inputs;
  std::vector<Entry> entries;     ///< For each point.
  std::vector<Profile> profiles;  ///< The narrowest first.
  std::vector<int> input_symbols;
  /// For each value, its buffer when it needs one of its own. Points share them.
  std::vector<int> buffers;
  std::vector<const plan::Step*> makers;  ///< For each value, the step that makes it, or null.
};

}  // namespace tempra::runtime
