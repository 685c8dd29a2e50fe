// The product of int8 or uint8 operands and int8 weights, exact in int32, on AVX2 and AVX-512.
#pragma once

#include "gemm.h"

namespace tempra::cpu {

/// Whether this processor has AVX-512 VNNI, and the settings allow it.
bool has_vnni();

/// Weights in panels: [panel][four terms][column][term], what each column's sum starts at, and a
/// byte that says whether they are small enough for ByteTile::pairs.
class BytePanels {
 public:
  /// More terms could overflow a sum.
  static constexpr int64_t kMostTerms = 1 << 16;

  /// The instruction takes unsigned operands, so signed ones are moved up by 128.
  BytePanels(Matrices layout, bool signed_left, bool on_tiles);

  sdk::Packing packing() const;
  void pack(const int8_t* from, int8_t* to) const;
  /// Adds the product of `gemm`, which has one matrix on each side and these panels as its B.
  void add_product(Schedule& schedule, Gemm gemm, const Epilogue& epilogue) const;

 private:
  Matrices layout_;
  bool signed_left_;
  bool on_tiles_;
  int64_t width_;  // A power of two.
  int64_t depth_;  // Both are padded.
  int64_t columns_;
};

}  // namespace tempra::cpu
