// The functions that the IR's call nodes name. Tempra's own, for strings, run on the host and size
// their own results. The others are custom operators, whose results' sizes are known beforehand.
#pragma once

#include <functional>
#include <span>

#include "calls/settings.h"
#include "ir/graph.h"

namespace tempra::calls {

/// Only a custom operator has a dot in its name.
bool is_built_in(std::string_view callee);

/// Any number of threads may call one. builtins.cpp says what each takes and gives.
using BuiltIn = std::function<std::vector<Tensor>(const std::vector<Tensor>& inputs)>;
/// Settings that it cannot work with are an error.
BuiltIn make_built_in(std::string_view callee, int64_t version, const Settings& settings);

/// Whether a call node runs on the host, with copies, when its graph is on this kind of device.
bool runs_on_host(const ir::Node& call, std::string_view device_kind);

/// Runs a call node on host tensors, with the symbols' values so far.
std::vector<Tensor> evaluate(const ir::Graph& graph, const ir::Node& call,
                             const std::vector<Tensor>& inputs, std::span<const int64_t> symbols);

}  // namespace tempra::calls
