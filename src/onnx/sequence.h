// What can be done with a sequence, in whichever way it is held.
#pragma once

#include "onnx/compound.h"

namespace tempra::onnx {

Value make_list(FoldingBuilder& builder, DType dtype, Values items);
/// The items along the first axis of a stored tensor.
Value make_stack(const Value& items, DType dtype);

Dim length_of(const Value& sequence);
/// A sequence whose items have one shape, as a stored tensor. An empty list takes `item` for it.
Value stack_items(const Value& sequence, const Shape& item);
/// The sequence as a packed one, for patterns that hold all of its items.
Compound pack_items(const Value& sequence, const std::vector<Pattern>& patterns);
/// A shape as a row of this width: see ir/ports.h.
Shape row_of(const Shape& shape, int64_t width);

/// `position` is an int64 scalar, which may count from the end.
Value item_at(const Value& sequence, const Value& position);
/// The sequence with `added` in place of the `erased` items from `position` on, which must exist.
Value splice(const Value& sequence, const Dim& position, int64_t erased, const Value& added);

/// Cuts `x` along an axis into pieces of these int64 lengths, which must add up to its size.
Value split_by_lengths(const Value& x, int64_t axis, const Value& lengths);
/// Joins the items along one of their axes, or along a new one.
Value concat_items(const Value& sequence, int64_t axis, bool new_axis);

}  // namespace tempra::onnx
