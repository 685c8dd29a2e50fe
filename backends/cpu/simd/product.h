// The innermost tile of a matrix product. Its sums stay in registers. For each term it loads one
// row of B's panel and broadcasts one element from each row of A, which is never packed.
#pragma once

#include <utility>

#include "simd/vector.h"

HWY_BEFORE_NAMESPACE();
namespace tempra::cpu::TEMPRA_ISA {

constexpr bool kManyRegisters = HWY_TARGET == HWY_AVX3 || HWY_ARCH_ARM_A64;
constexpr std::array<TileShape, 2> kShapes = kManyRegisters
                                                 ? std::array<TileShape, 2>{{{6, 4}, {8, 3}}}
                                                 : std::array<TileShape, 2>{{{6, 2}, {4, 3}}};

template <int Rows, int Vectors>
HWY_INLINE void add_term(V (&sums)[Rows][Vectors], const float* (&rows)[Rows], int64_t k,
                         const float* panel) {
  V b[Vectors];
  TEMPRA_UNROLL
  for (int v = 0; v < Vectors; ++v) b[v] = load(panel + v * kLanes);
  TEMPRA_UNROLL
  for (int r = 0; r < Rows; ++r) {
    V a = splat(rows[r][k]);
    TEMPRA_UNROLL
    for (int v = 0; v < Vectors; ++v) sums[r][v] = hn::MulAdd(a, b[v], sums[r][v]);
  }
}

template <int Rows, int Vectors>
void multiply(const ProductTile& tile) {
  constexpr int kWidth = Vectors * kLanes;
  const Sink& sink = tile.sink;
  V sums[Rows][Vectors];
  if (!tile.first) {
    TEMPRA_EACH_SUM sums[r][v] = load(sink.data + r * sink.step + v * kLanes);
  } else if (sink.bias != nullptr) {
    TEMPRA_EACH_SUM sums[r][v] = load(sink.bias + v * kLanes);
  } else {
    TEMPRA_EACH_SUM sums[r][v] = zero();
  }
  const float* rows[Rows];
  const float* residual = tile.last ? sink.residual : nullptr;
  TEMPRA_UNROLL
  for (int r = 0; r < Rows; ++r) {
    rows[r] = tile.rows[r];
    TEMPRA_UNROLL
    for (int column = 0; column < kWidth; column += 16) {
      __builtin_prefetch(sink.data + r * sink.step + column, 1);
      if (residual != nullptr) __builtin_prefetch(residual + r * sink.residual_step + column);
    }
  }

  const float* panel = tile.panel;
  const char* prefetch = tile.prefetch;
  for (const Segment* segment = tile.segments; segment != tile.segments_end; ++segment) {
    int64_t k = segment->offset;
    for (int64_t end = k + segment->depth / 4 * 4; k != end; k += 4, panel += 4 * kWidth) {
      __builtin_prefetch(prefetch, 0, 2);
      prefetch += tile.prefetch_step;
      TEMPRA_UNROLL
      for (int i = 0; i < 4; ++i) add_term(sums, rows, k + i, panel + i * kWidth);
    }
    for (int64_t end = segment->offset + segment->depth; k != end; ++k, panel += kWidth) {
      add_term(sums, rows, k, panel);
    }
  }
  finish(sums, sink, tile.last, kLanes);
}

template <int Rows, int Vectors>
constexpr ProductFunction product_function() {
  if constexpr ((Rows <= kShapes[0].rows && Vectors <= kShapes[0].vectors) ||
                (Rows <= kShapes[1].rows && Vectors <= kShapes[1].vectors)) {
    return multiply<Rows, Vectors>;
  } else {
    return nullptr;
  }
}

template <int... Row>
constexpr decltype(Simd::product) product_table(std::integer_sequence<int, Row...> /*rows*/) {
  return {{{product_function<Row + 1, 1>(), product_function<Row + 1, 2>(),
            product_function<Row + 1, 3>(), product_function<Row + 1, 4>()}...}};
}

constexpr auto kProducts = product_table(std::make_integer_sequence<int, Simd::kMostRows>());

}  // namespace tempra::cpu::TEMPRA_ISA
HWY_AFTER_NAMESPACE();
