// The reference evaluator: what each operator means, written to be obviously right. It computes in
// double or in 64-bit integers, and rounds once for each node.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "ir/graph.h"

namespace tempra::reference {

/// Sees each value of the top-level graph once it is known, inputs too.
using Observer = std::function<void(ir::ValueId, const Tensor&)>;

/// Runs `graph` on host tensors. Symbols that are bare in the inputs' shapes take their values from
/// the inputs, and others from `symbols`, by id. Results may share memory with inputs and
/// constants.
std::vector<Tensor> evaluate(const ir::Graph& graph, const std::vector<Tensor>& inputs,
                             std::vector<int64_t> symbols = {}, const Observer& observer = {});

/// Runs one node, which is not a host operator and whose result has this type.
Tensor evaluate_node(const ir::Node& node, const std::vector<Tensor>& inputs, const ir::Type& type,
                     std::span<const int64_t> symbols = {});

}  // namespace tempra::reference
