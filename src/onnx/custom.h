// Nodes that become calls of functions: see src/calls.
#pragma once

#include "calls/settings.h"
#include "onnx/call.h"
#include "onnx/compound.h"

namespace tempra::onnx {

/// Whether a custom operator of the node's domain and name is registered.
bool is_custom(const NodeProto& node);
Values lower_custom(Call& c);

/// Calls one of Tempra's own functions. A size in `results` may be a new symbol.
Values call_built_in(std::string_view callee, const calls::Settings& settings, const Values& inputs,
                     const std::vector<ir::Type>& results, bool on_strings = true);

}  // namespace tempra::onnx
