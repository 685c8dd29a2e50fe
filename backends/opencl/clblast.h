// float32 products and convolutions through CLBlast, which is loaded on first use.
#pragma once

#include "recipe.h"

namespace tempra::opencl {

/// Those that fit the region, whether or not the library is there.
std::vector<Tactic> clblast_tactics(const sdk::Region& region);
/// False, with one warning, where it cannot be used.
bool has_clblast();
sdk::LibraryDescription describe_clblast();

}  // namespace tempra::opencl
