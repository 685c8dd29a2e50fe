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
  int64_t i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
    V x[4];
    TEMPRA_UNROLL
    for (int v = 0; v < 4; ++v) x[v] = load(row + i + v * kLanes);
    // The loop below sorts out a NaN from infinities of both signs.
    if (!hn::AllFalse(Floats(), hn::IsNaN((x[0] + x[1]) + (x[2] + x[3])))) break;
    best = hn::Max(best, Largest ? hn::Max(hn::Max(x[0], x[1]), hn::Max(x[2], x[3]))
                                 : hn::Neg(hn::Min(hn::Min(x[0], x[1]), hn::Min(x[2], x[3]))));
  }
  for (; i < count; i += kLanes) {
    V x = load(row + i, count - i);
    if (!hn::AllFalse(Floats(), hn::IsNaN(x))) return NAN;
    if (!Largest) x = hn::Neg(x);
    best = hn::Max(best, count - i < kLanes ? keep(x, count - i, best) : x);
  }
  return Largest ? max_lanes(best) : -max_lanes(best);
}

inline void scale_row(float* row, int64_t count, float factor) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) store(load(row + i) * splat(factor), row + i);
  if (i < count) store(load(row + i, count - i) * splat(factor), row + i, count - i);
}

inline void normalize(const float* from, float* to, int64_t count, const Norm& given) {
  const Norm norm = given;  // Stores cannot change a copy.
  auto size = static_cast<float>(count);
  // Summing around the first element keeps the mean exact for a row far from zero.
  float first = std::isfinite(from[0]) ? from[0] : 0;
  float mean = norm.center ? first + sum_around<false>(from, count, first) / size : 0;
  float factor = 1 / std::sqrt(sum_around<true>(from, count, mean) / size + norm.epsilon);
  for (int64_t i = 0; i < count; i += kLanes) {
    int64_t left = count - i;
    __builtin_prefetch(from + count + i);
    __builtin_prefetch(to + count + i, 1);
    V x = (load(from + i, left) - splat(mean)) * splat(factor);
    if (norm.scale != nullptr) x *= load(norm.scale + i, left);
    if (norm.shift != nullptr) x += load(norm.shift + i, left);
    store(x, to + i, left);
  }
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

}  // namespace tempra::cpu::TEMPRA_ISA
HWY_AFTER_NAMESPACE();
