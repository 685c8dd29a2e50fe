// Steps that the lowerings which move elements by computed positions have in common.
#pragma once

#include <functional>
#include <vector>

#include "onnx/call.h"

namespace tempra::onnx {

/// The index as an int64, counted from the end if negative. One outside `size` fails the run.
Value checked(Value index, const Dim& size);
/// The nearest index within `size` to a whole number of any dtype, or 0 for NaN.
Value clamped(Value index, const Dim& size);
/// Whether a position lies within `size`.
Value inside(Value position, const Dim& size);

/// A size as a scalar of the dtype of `like`.
Value number_like(Value like, const Dim& size);
/// The numbers below `count`, in the dtype of `like`, with `trailing` axes of size 1 after them.
Value count_to(Value like, const Dim& count, int64_t trailing = 0);
/// `x` with `count` more axes of size 1 at its end.
Value with_trailing(Value x, int64_t count);
/// `x` at one place along an axis, which is dropped.
Value pick(Value x, int64_t axis, const Dim& place);
/// For each index, that element of the same row of `x`, along the last axis.
Value take_along(Value x, Value indices);
/// The places in the flattened `x` of the elements that are not zero.
Value nonzero_places(Value x);

/// The weight of a pixel at this distance in cubic interpolation.
Value cubic_weight(Value distance, double a);

/// The state after `step` has been applied to it for each int64 trip number below `trips`. A step
/// keeps the state's types, and reads nothing but its arguments: it may be given another builder.
using Step = std::function<std::vector<Value>(Value trip, std::vector<Value> state)>;
std::vector<Value> iterate(const Dim& trips, std::vector<Value> state, const Step& step);

}  // namespace tempra::onnx
