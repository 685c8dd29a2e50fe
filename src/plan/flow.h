// How results pass between a plan's layers, for reports.
#pragma once

#include <set>

#include "plan/plan.h"

namespace tempra::plan {

struct Flow {
  const Step* step = nullptr;  ///< A launch or a call.
  std::set<size_t> reads;      ///< The places of the earlier layers whose results it reads.
  uint64_t live_bytes = 0;     ///< Of its results, and of earlier ones that are still needed.
};

/// At the sizes that the first point was tuned at.
ir::Ints typical_shape(const Plan& plan, ValueId value);
uint64_t typical_bytes(const Plan& plan, ValueId value);

/// The layers of the first point in order, with those of a subgraph where it runs.
std::vector<Flow> trace_flow(const Plan& plan);

/// The nodes that make, from values with the inputs' first axis, a value without that axis.
std::vector<std::string> find_batch_reductions(const ir::Graph& graph);

}  // namespace tempra::plan
