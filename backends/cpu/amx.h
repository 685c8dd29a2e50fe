// Products of bytes on Intel's matrix tiles.
#pragma once

#include "simd.h"

namespace tempra::cpu {

constexpr int64_t kAmxRows = 16;
constexpr int64_t kAmxTerms = 64;

/// Whether the processor has them, the settings allow them, and Linux grants them to this process.
bool has_amx();

/// As a ByteFunction, for any number of rows. It reads on to a whole tile of rows and of terms.
void multiply_on_tiles(const ByteTile& strip, int64_t rows);

}  // namespace tempra::cpu
