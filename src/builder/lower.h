// Between drafts and the final plan, a step's `kernel` is a place in the table of regions.
#pragma once

#include "builder/draft.h"

namespace tempra::builder {

/// Writes the drafts out as blocks, with their chosen layouts and the conversions that those need.
plan::Plan lower(const std::vector<Draft>& drafts, const plan::Model& model,
                 std::string_view device_kind);

/// Logs each operator on numbers that a plan for this kind of device runs on the host.
void warn_of_host_calls(const ir::Graph& graph, std::string_view device_kind);

/// Logs how many of the plan's layers the device leaves to the CPU.
void warn_of_host_layers(const plan::Plan& plan);

/// Replaces runs of layers with joined regions where the device has them and they are faster.
/// `tune` finds the regions' winners.
void join_layers(plan::Plan& plan, const plan::Model& model, RegionTable& regions,
                 const std::function<void(const std::set<int>&)>& tune);

}  // namespace tempra::builder
