// What follows an anchor, applied to each tile of its result.
//
// Where the output's rows are evenly spaced floats, a tile goes straight there, and a bias, a
// residual and a simple activation are applied in registers. The interpreter does the rest while
// the tile is in cache.
#pragma once

#include <optional>

#include "nest.h"

namespace tempra::cpu {

/// The front of an epilogue that a Sink can do.
struct Fused {
  struct Addend {
    ir::ValueId buffer = -1;  ///< -1 for none.
    int64_t offset = 0;
    int64_t row_step = 0;
  };

  Addend bias;
  Addend residual;
  Activation activation;
  int64_t offset = 0;  ///< Of the output.
  int64_t row_step = 0;
};

/// An epilogue at fixed sizes. Its columns are one axis of the anchor's result, and its rows are
/// the others, in order.
class Outlet {
 public:
  /// Where the sums of `rect` go.
  Sink open(const Launch& launch, int member, const Rect& rect) const;
  /// Does what the sink left undone.
  void close(const Launch& launch, int member, const Rect& rect, const Sink& sink) const;

 private:
  friend class Epilogue;

  std::optional<Fused> fused_;
  std::optional<Nest> rest_;
  Area tile_;
  DType dtype_ = DType::float32;
};

class Epilogue {
 public:
  struct Split {
    Fused fused;
    std::optional<sdk::LoopProgram> rest;  ///< Its anchor is what the sink stored.
  };

  Epilogue(const ir::Graph& graph, const ir::Node& anchor, int column_axis)
      : Epilogue(graph, anchor, column_axis, {graph.outputs[0]}) {}
  Epilogue(const ir::Graph& graph, const ir::Node& anchor, int column_axis,
           const sdk::Placed& target);

  const sdk::LoopProgram& program() const { return program_; }
  const Sweep& sweep() const { return sweep_; }
  /// Whether neighbouring columns are neighbours in the output too.
  bool columns_are_adjacent() const;
  /// Nothing if tiles cannot go straight to the output.
  std::optional<Split> split(Symbols symbols) const;

  /// The kernel's tiles hold at most `tile_floats`, with their rows filled up to whole vectors.
  /// `spills` says that it writes those fillers.
  Outlet bind(Schedule& schedule, int64_t tile_floats, bool spills) const;

 private:
  sdk::LoopProgram program_;
  Sweep sweep_;
  DType dtype_;
};

}  // namespace tempra::cpu
