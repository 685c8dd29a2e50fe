#pragma once

#include <cstdint>

#include "tempra/tensor.hpp"

namespace tempra {

/// Fills a host tensor with values that depend on `seed` alone: floats uniform in [-1, 1), and 0
/// or 1 otherwise, which are valid as indices and as masks almost anywhere.
void fill_random(const Tensor& tensor, uint64_t seed);

}  // namespace tempra
