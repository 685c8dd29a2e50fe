// Regions that change a few rows of an input, as a KV cache's update does.
#pragma once

#include <optional>

#include "sdk/backend.h"

namespace tempra::sdk {

/// The input that a region gives back with some rows changed, where it does nothing else with it.
/// If the output is given that input's memory, only those rows need writing.
std::optional<ir::ValueId> find_updated_input(const Region& region);

}  // namespace tempra::sdk
