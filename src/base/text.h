// How strings lie in a graph: as uint16 codes along a further last axis. A code is a byte plus 1,
// and 0s pad the end, so equal strings have equal codes whatever bytes they hold.
#pragma once

#include <cstdint>

#include "tempra/tensor.hpp"

namespace tempra {

/// The bytes in the longest string.
int64_t text_width(const Tensor& strings);
/// The codes, on an axis of at least `least_width`.
Tensor encode_text(const Tensor& strings, int64_t least_width = 1);
/// For host tensors. Anything but uint16 with an axis is an error.
Tensor decode_text(const Tensor& codes);

}  // namespace tempra
