// Random numbers are a hash of each element's index and of a state, so they need no operator of
// their own and every device draws the same ones.
#pragma once

#include "onnx/model.h"
#include "onnx/value.h"

namespace tempra::onnx {

bool may_draw(const NodeProto& node);
/// The state within one trip of a loop.
Value state_of_trip(const Value& state, const Value& trip);

}  // namespace tempra::onnx
