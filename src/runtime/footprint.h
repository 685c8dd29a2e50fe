#pragma once

#include <optional>

#include "runtime/engine.h"

namespace tempra::runtime {

/// The most that a context holds on the device beside its arena: copies of inputs and outputs, and
/// what passes between segments. Nothing where a size has no range, or depends on data or on a
/// loop.
std::optional<uint64_t> most_buffer_bytes(const Engine& engine);

}  // namespace tempra::runtime
