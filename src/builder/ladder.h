// The sizes within a profile at which the graph is planned. docs/shapes.md gives the reasons.
#pragma once

#include <cstdint>
#include <vector>

#include "ir/graph.h"

namespace tempra::builder {

/// The multiply-adds of the graph's products, or its elements where no range changes those. Only
/// symbols with ranges are left in it; the rest are at their typical values.
Dim measure_work(const ir::Graph& graph);

struct Rung {
  ir::Ints sizes;  ///< A value for each symbol.
  int64_t work = 0;
};

/// Sizes that the graph accepts, on a walk from the typical ones of `symbols` to both ends of their
/// ranges. No layer has more than `memory` bytes at its edge at any of them. The most useful come
/// first, so any start of the list is a thinner ladder. The typical sizes are not in it.
std::vector<Rung> make_ladder(const ir::Graph& graph, const ir::Symbols& symbols, const Dim& work,
                              uint64_t memory);

}  // namespace tempra::builder
