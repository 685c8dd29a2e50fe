// Cuts an elementwise program where its concats and pads change sides, so that no piece has to ask
// for each element which side it is on.
#pragma once

#include <vector>

#include "schedule.h"
#include "sdk/loop.h"

namespace tempra::cpu {

/// Programs of fixed size that make the same stores between them. None if there is nothing to gain.
std::vector<sdk::LoopProgram> cut_into_pieces(const sdk::LoopProgram& program, Symbols symbols);

}  // namespace tempra::cpu
