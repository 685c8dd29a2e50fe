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
  int64_t steps;  ///< Of 128 bytes along the depth.
  bool may_split = true;
  int tile_columns = 0;  ///< Nonzero where a tile must be this wide.
};

struct HopperTiling {
  int rows = 64;
  int columns = 64;
  int teams = 1;
  int groups = 1;
  int split = 1;
  bool pair = false;

  /// Whether a block has a multiprocessor to itself. The others are small enough to share one with
  /// the kernel ahead, and so to load their weights while it runs.
  bool large() const { return teams * groups > 1; }
  /// Whether a block stays and takes many tiles.
  bool persistent() const { return large() && split == 1; }
  int threads() const { return large() ? (teams * groups + 1) * 128 : 160; }
  /// For each working thread.
  int registers() const { return teams * groups == 2 ? 232 : 160; }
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
