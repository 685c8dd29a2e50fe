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

/// The layers of the first point in order, those of a subgraph after all of its user's graph.
std::vector<Flow> trace_flow(const Plan& plan);

}  // namespace tempra::plan
