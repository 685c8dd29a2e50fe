// The running softmax of attention, and the products of a single query.
#pragma once

#include "simd/rows.h"

HWY_BEFORE_NAMESPACE();
namespace tempra::cpu::TEMPRA_ISA {

inline float weigh_scores(float* scores, const float* mask, int64_t count, float scale,
                          RunningSoftmax& state) {
  V best[2] = {splat(state.max), splat(state.max)};
  int64_t i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    TEMPRA_UNROLL
    for (int v = 0; v < 2; ++v) {
      int64_t at = i + v * kLanes;
      V x = hn::MulAdd(load(scores + at), splat(scale), mask != nullptr ? load(mask + at) : zero());
      store(x, scores + at);
      best[v] = hn::Max(best[v], x);
    }
  }
  for (; i < count; i += kLanes) {
    V added = mask != nullptr ? load(mask + i, count - i) : zero();
    V x = hn::MulAdd(load(scores + i, count - i), splat(scale), added);
    store(x, scores + i, count - i);
    best[0] = hn::Max(best[0], keep(x, count - i, best[0]));
  }
  float max = max_lanes(hn::Max(best[0], best[1]));
  // While every key is hidden, the weights are 0.
  float center = max == -INFINITY ? 0 : max;
  float shrink = hn::GetLane(exp_normal(splat(state.max - center)));
  state = {max, state.sum * shrink + exponentiate(scores, count, center)};
  return shrink;
}

template <int Vectors>
void weigh_columns_of(const ScoreColumns& given) {
  constexpr int kWidth = Vectors * kLanes;
  const ScoreColumns block = given;
  V best[Vectors];
  TEMPRA_UNROLL
  for (int v = 0; v < Vectors; ++v) best[v] = load(block.max + v * kLanes);
  for (int64_t key = 0; key < block.keys; ++key) {
    float* row = block.scores + key * kWidth;
    V x[Vectors];
    if (block.mask == nullptr || block.mask_by_key) {
      V added = block.mask != nullptr ? splat(block.mask[key]) : zero();
      TEMPRA_UNROLL
      for (int v = 0; v < Vectors; ++v)
        x[v] = hn::MulAdd(load(row + v * kLanes), splat(block.scale), added);
    } else {
      TEMPRA_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        V added = load(block.mask + key * kWidth + v * kLanes);
        x[v] = hn::MulAdd(load(row + v * kLanes), splat(block.scale), added);
      }
    }
    if (key >= block.visible) {
      TEMPRA_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        int64_t blind = std::clamp<int64_t>(key - block.visible + 1 - v * kLanes, 0, kLanes);
        x[v] = keep(splat(-INFINITY), blind, x[v]);
      }
    }
    TEMPRA_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      store(x[v], row + v * kLanes);
      best[v] = hn::Max(best[v], x[v]);
    }
  }

  V sums[Vectors];
  TEMPRA_UNROLL
  for (int v = 0; v < Vectors; ++v) {
    V before = load(block.max + v * kLanes);
    store(best[v], block.max + v * kLanes);
    best[v] = hn::IfThenZeroElse(best[v] == splat(-INFINITY), best[v]);
    store(exp_normal(before - best[v]), block.shrink + v * kLanes);
    sums[v] = zero();
  }
  for (float *row = block.scores, *end = row + block.keys * kWidth; row != end; row += kWidth) {
    TEMPRA_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      V weight = exp_normal(load(row + v * kLanes) - best[v]);
      store(weight, row + v * kLanes);
      sums[v] += weight;
    }
  }
  TEMPRA_UNROLL
  for (int v = 0; v < Vectors; ++v) {
    float* sum = block.sum + v * kLanes;
    store(hn::MulAdd(load(sum), load(block.shrink + v * kLanes), sums[v]), sum);
  }
}

inline void weigh_columns(const ScoreColumns& block) {
  constexpr void (*kByVectors[])(const ScoreColumns&) = {weigh_columns_of<1>, weigh_columns_of<2>,
                                                         weigh_columns_of<3>, weigh_columns_of<4>};
  kByVectors[block.vectors - 1](block);
}

inline void dots(Strided matrix, int64_t rows, int64_t columns, const float* vector, float* to) {
  for (int64_t row = 0; row < rows; ++row) {
    const float* from = matrix.row<float>(row);
    V sum = zero();
    for (int64_t i = 0; i < columns; i += kLanes) {
      sum = hn::MulAdd(load(from + i, columns - i), load(vector + i, columns - i), sum);
    }
    to[row] = sum_lanes(sum);
  }
}

template <int Vectors>
HWY_INLINE void mix_columns(const float* from, int64_t step, int64_t rows, const float* weights,
                            float* to, int64_t tail) {
  V sums[Vectors];
  TEMPRA_UNROLL
  for (V& sum : sums) sum = zero();
  for (int64_t row = 0; row < rows; ++row, from += step) {
    TEMPRA_UNROLL
    for (int v = 0; v < Vectors; ++v)
      sums[v] = hn::MulAdd(load(from + v * kLanes, tail), splat(weights[row]), sums[v]);
  }
  TEMPRA_UNROLL
  for (int v = 0; v < Vectors; ++v)
    store(load(to + v * kLanes, tail) + sums[v], to + v * kLanes, tail);
}

inline void mix(Strided matrix, int64_t rows, int64_t columns, const float* weights, float* to) {
  const float* from = matrix.row<float>(0);
  int64_t i = 0;
  for (; i + 4 * kLanes <= columns; i += 4 * kLanes) {
    mix_columns<4>(from + i, matrix.row_step, rows, weights, to + i, kLanes);
  }
  for (; i < columns; i += kLanes) {
    mix_columns<1>(from + i, matrix.row_step, rows, weights, to + i, columns - i);
  }
}

}  // namespace tempra::cpu::TEMPRA_ISA
HWY_AFTER_NAMESPACE();
