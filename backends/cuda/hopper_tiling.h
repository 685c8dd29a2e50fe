// The shapes of kernels/hopper_product.cu, and a cost model that picks those worth timing.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "cuda/recipe.h"

namespace tempra::cuda {

struct ProductSize {
  int64_t rows;
  int64_t columns;
  int64_t steps;  ///< Of 64 along the depth.
};

struct HopperTiling {
  int rows = 64;
  int columns = 64;
  int teams = 1;
  int groups = 1;
  int split = 1;
  bool pair = false;

  /// Whether a block stays and takes many tiles. The others are small enough to share a
  /// multiprocessor with the kernel ahead, and so to load their weights while it runs.
  bool persistent() const { return teams * groups > 1; }
  int threads() const { return persistent() ? 384 : 160; }
  int cluster() const { return pair ? 2 : split; }
  int stages(const Target& target, int64_t steps) const;
  int shared_memory(int stages) const;
  int64_t blocks(const Target& target, int64_t all_rows, int64_t all_columns) const;
  /// Such as "64x32.split2", "128x128.teams" or "128x256.wide.pair".
  std::string name() const;
};

/// Likeliest first.
std::vector<HopperTiling> promising_tilings(const Target& target, ProductSize size);

}  // namespace tempra::cuda
