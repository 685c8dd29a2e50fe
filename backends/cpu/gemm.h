// The matrix product behind matmul and conv.
//
// A task makes one block of the result. It takes the terms a few hundred at a time, so that its
// parts of A and B stay in the second-level cache, and fetches the next part of B meanwhile. A is
// read in place, B is packed, and tasks share nothing that they write. The result's bits do not
// depend on the threads.
#pragma once

#include <vector>

#include "epilogue.h"
#include "packed.h"

namespace tempra::cpu {

struct Gemm {
  Array a;
  Axes rows;                      ///< Where each row of a matrix of A starts.
  std::vector<Segment> segments;  ///< A row's terms, in the order of B's rows.
  Array b;                        ///< In panels.
  int64_t columns = 0;
  /// The products: where each one's A starts, and which matrix of B it takes.
  Axes a_batches;
  Axes b_batches;
  /// Their results lie side by side, as a convolution's groups do, and not one under another.
  bool side_by_side = false;
  std::optional<PackedWeights> packed;  ///< In the place of `b`.
};

struct Tiling {
  TileShape shape;
  int64_t depth;  ///< The most terms that are taken at a time. A multiple of 16.

  int64_t width() const { return int64_t{shape.vectors} * simd().lanes; }
  /// At this step, the tiles of these rows fetch the next panel between them, as far as they can.
  int64_t prefetch_step(int64_t rows) const {
    int64_t tiles = divide_up(rows, shape.rows);
    return std::min<int64_t>(divide_up(4 * width() * int64_t{sizeof(float)}, tiles), 256);
  }
};

void add_gemm(Schedule& schedule, Gemm gemm, const Tiling& tiling, const Epilogue& epilogue);

}  // namespace tempra::cpu
