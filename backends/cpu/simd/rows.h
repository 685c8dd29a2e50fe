// Reductions and normalizations of one row of floats.
#pragma once

#include <algorithm>

#include "simd/vector.h"

HWY_BEFORE_NAMESPACE();
namespace tempra::cpu::TEMPRA_ISA {

/// The sum of (x - center), or of its square.
template <bool Squares>
HWY_INLINE float sum_around(const float* row, int64_t count, float center) {
  constexpr int64_t kPiece = 4096;  // Pieces are added in double, so long rows lose nothing.
  double total = 0;
  for (int64_t i = 0; i < count;) {
    int64_t end = std::min(i + kPiece, count);
    V sums[4] = {zero(), zero(), zero(), zero()};
    for (; i + 4 * kLanes <= end; i += 4 * kLanes) {
      TEMPRA_UNROLL
      for (int v = 0; v < 4; ++v) {
        V x = load(row + i + v * kLanes) - splat(center);
        sums[v] = Squares ? hn::MulAdd(x, x, sums[v]) : sums[v] + x;
      }
    }
    for (; i < end; i += kLanes) {
      V x = keep(load(row + i, end - i) - splat(center), end - i, zero());
      sums[0] = Squares ? hn::MulAdd(x, x, sums[0]) : sums[0] + x;
    }
    total += sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }
  return static_cast<float>(total);
}

inline float sum_row(const float* row, int64_t count) { return sum_around<false>(row, count, 0); }

template <bool Largest>
float extreme(const float* row, int64_t count) {
  V best = splat(-INFINITY);
  for (int64_t i = 0; i < count; i += kLanes) {
    V x = load(row + i, count - i);
    if (!hn::AllFalse(Floats(), hn::IsNaN(x))) return NAN;
    if (!Largest) x = hn::Neg(x);
    best = hn::Max(best, count - i < kLanes ? keep(x, count - i, best) : x);
  }
  return Largest ? max_lanes(best) : -max_lanes(best);
}

/// x becomes (x - center) * factor.
HWY_INLINE void rescale(float* row, int64_t count, float center, float factor) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    store((load(row + i) - splat(center)) * splat(factor), row + i);
  }
  if (i < count)
    store((load(row + i, count - i) - splat(center)) * splat(factor), row + i, count - i);
}

inline void scale_row(float* row, int64_t count, float factor) { rescale(row, count, 0, factor); }

inline void normalize(float* row, int64_t count, float epsilon, bool center) {
  auto size = static_cast<float>(count);
  // Summing around the first element keeps the mean exact for a row far from zero.
  float first = std::isfinite(row[0]) ? row[0] : 0;
  float mean = center ? first + sum_around<false>(row, count, first) / size : 0;
  float variance = sum_around<true>(row, count, mean) / size;
  rescale(row, count, mean, 1 / std::sqrt(variance + epsilon));
}

/// Replaces x by exp(x - max), and gives the sum.
HWY_INLINE float exponentiate(float* row, int64_t count, float max) {
  constexpr int64_t kPiece = 4096;
  double total = 0;
  int64_t i = 0;
  while (i < count) {
    int64_t end = std::min(i + kPiece, count);
    V sum = zero();
    for (; i + 4 * kLanes <= end; i += 4 * kLanes) {
      V e[4];
      TEMPRA_UNROLL
      for (int v = 0; v < 4; ++v) e[v] = exp_normal(load(row + i + v * kLanes) - splat(max));
      TEMPRA_UNROLL
      for (int v = 0; v < 4; ++v) store(e[v], row + i + v * kLanes);
      sum += (e[0] + e[1]) + (e[2] + e[3]);
    }
    for (; i < end; i += kLanes) {
      V e = keep(exp_normal(load(row + i, end - i) - splat(max)), end - i, zero());
      store(e, row + i, end - i);
      sum += e;
    }
    total += sum_lanes(sum);
  }
  return static_cast<float>(total);
}

inline void softmax(float* row, int64_t count) {
  scale_row(row, count, 1 / exponentiate(row, count, extreme<true>(row, count)));
}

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

}  // namespace tempra::cpu::TEMPRA_ISA
HWY_AFTER_NAMESPACE();
