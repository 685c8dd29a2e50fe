#pragma once

#include "builder/tuner.h"
#include "runtime/engine.h"

namespace tempra::builder {

/// Makes an engine from the regions' present winners.
using MakeEngine = std::function<std::unique_ptr<runtime::Engine>()>;

/// Neighbours change a layer's time, through caches and overlapped launches. This tries each
/// region's close rivals in the whole graph, until the deadline, and keeps those that win.
/// `uses` counts the layers that have each region.
void settle_close_calls(const std::map<int, int>& uses, RegionTable& regions, Tuner& tuner,
                        const MakeEngine& make_engine,
                        std::chrono::steady_clock::time_point deadline);

}  // namespace tempra::builder
