// Winograd's transforms, with channels along the vectors.
//
// A line of n results and three taps is a product of polynomials, found from its values at n + 2
// points: 0, 1, -1 and infinity, or 0, kNear, -kNear, kFar, -kFar and infinity. Points on both
// sides of 1 in size round less than whole numbers do.
#pragma once

#include "simd/vector.h"

HWY_BEFORE_NAMESPACE();
namespace tempra::cpu::TEMPRA_ISA {

constexpr float kNear = 0.625f;
constexpr float kFar = 1.5f;
constexpr float kNear2 = kNear * kNear;
constexpr float kFar2 = kFar * kFar;

/// The taps' polynomial at each point, over the product of the point's distances from the others.
template <int N>
HWY_INLINE void evaluate_taps(const V (&g)[3], V (&to)[N + 2]) {
  constexpr float kPoints[] = {N == 2 ? 1 : kNear, kFar};
  constexpr float kDivisors[] = {N == 2 ? 2 : 2 * kNear2 * (kNear2 - kFar2),
                                 2 * kFar2 * (kFar2 - kNear2)};
  to[0] = g[0] / splat(N == 2 ? -1 : kNear2 * kFar2);
  TEMPRA_UNROLL
  for (int i = 0; i < N / 2; ++i) {
    V even = hn::MulAdd(g[2], splat(kPoints[i] * kPoints[i]), g[0]);
    to[2 * i + 1] = hn::MulAdd(g[1], splat(kPoints[i]), even) / splat(kDivisors[i]);
    to[2 * i + 2] = hn::NegMulAdd(g[1], splat(kPoints[i]), even) / splat(kDivisors[i]);
  }
  to[N + 1] = g[2];
}

HWY_INLINE void spread_line(const V (&d)[4], V (&to)[4]) {
  to[0] = d[2] - d[0];
  to[1] = d[2] + d[1];
  to[2] = d[2] - d[1];
  to[3] = d[3] - d[1];
}

HWY_INLINE void spread_line(const V (&d)[6], V (&to)[6]) {
  TEMPRA_UNROLL
  for (int i = 0; i < 2; ++i) {
    to[5 * i] = hn::MulAdd(d[i], splat(kNear2 * kFar2),
                           hn::NegMulAdd(d[i + 2], splat(kNear2 + kFar2), d[i + 4]));
    V other = splat(i == 0 ? kFar2 : kNear2);
    V even = hn::NegMulAdd(d[2], other, d[4]);
    V odd = hn::NegMulAdd(d[1], other, d[3]);
    to[2 * i + 1] = hn::MulAdd(odd, splat(i == 0 ? kNear : kFar), even);
    to[2 * i + 2] = hn::NegMulAdd(odd, splat(i == 0 ? kNear : kFar), even);
  }
}

HWY_INLINE void fold_line(const float* from, int64_t step, V (&to)[2]) {
  V plus = load(from + step);
  V minus = load(from + 2 * step);
  to[0] = load(from) + plus + minus;
  to[1] = plus - minus + load(from + 3 * step);
}

HWY_INLINE void fold_line(const float* from, int64_t step, V (&to)[4]) {
  V near_even = load(from + step) + load(from + 2 * step);
  V near_odd = load(from + step) - load(from + 2 * step);
  V far_even = load(from + 3 * step) + load(from + 4 * step);
  V far_odd = load(from + 3 * step) - load(from + 4 * step);
  to[0] = load(from) + near_even + far_even;
  to[1] = hn::MulAdd(near_odd, splat(kNear), far_odd * splat(kFar));
  to[2] = hn::MulAdd(near_even, splat(kNear2), far_even * splat(kFar2));
  to[3] = hn::MulAdd(near_odd, splat(kNear2 * kNear),
                     hn::MulAdd(far_odd, splat(kFar2 * kFar), load(from + 5 * step)));
}

template <int N>
void winograd_weights(const float* taps, int64_t count, float* to) {
  for (int64_t i = 0; i < count; i += kLanes) {
    V columns[3][N + 2];
    for (int x = 0; x < 3; ++x) {
      const float* top = taps + x * count + i;
      evaluate_taps<N>({load(top), load(top + 3 * count), load(top + 6 * count)}, columns[x]);
    }
    for (int y = 0; y < N + 2; ++y) {
      V row[N + 2];
      evaluate_taps<N>({columns[0][y], columns[1][y], columns[2][y]}, row);
      for (int x = 0; x < N + 2; ++x) store(row[x], to + (y * (N + 2) + x) * count + i);
    }
  }
}

template <int Side>
HWY_INLINE void spread_tile(const float* const* pixels, int64_t channel, int64_t tail, float* to,
                            int64_t step) {
  V columns[Side][Side];
  V line[Side];
  TEMPRA_UNROLL
  for (int x = 0; x < Side; ++x) {
    TEMPRA_UNROLL
    for (int y = 0; y < Side; ++y) line[y] = load(pixels[y * Side + x] + channel, tail);
    spread_line(line, columns[x]);
  }
  TEMPRA_UNROLL
  for (int y = 0; y < Side; ++y) {
    V row[Side];
    TEMPRA_UNROLL
    for (int x = 0; x < Side; ++x) line[x] = columns[x][y];
    spread_line(line, row);
    TEMPRA_UNROLL
    for (int x = 0; x < Side; ++x, to += step) store(row[x], to);
  }
}

template <int N>
void winograd_input(const float* const* pixels, int64_t channels, float* to, int64_t step) {
  int64_t i = 0;
  for (; i + kLanes <= channels; i += kLanes) spread_tile<N + 2>(pixels, i, kLanes, to + i, step);
  if (i < channels) spread_tile<N + 2>(pixels, i, channels - i, to + i, step);
}

template <int N>
void winograd_fold_rows(float* tile, int64_t width) {
  int64_t step = (N + 2) * width;
  for (float* top = tile; top != tile + step; top += kLanes) {
    V lines[N];
    fold_line(top, step, lines);
    TEMPRA_UNROLL
    for (int y = 0; y < N; ++y) store(lines[y], top + y * step);
  }
}

template <int N>
void winograd_write_line(const float* line, int64_t width, int64_t pixels, int64_t columns,
                         const Sink& given) {
  const Sink whole = given;
  for (int64_t pixel = 0; pixel < pixels; pixel += N, line += (N + 2) * (N + 2) * width) {
    for (int64_t i = 0; i < columns; i += kLanes) {
      Sink sink = whole.at(pixel, i);
      V bias = sink.bias != nullptr ? load(sink.bias, columns - i) : zero();
      V results[N];
      fold_line(line + i, width, results);
      if (pixel + N <= pixels && i + kLanes <= columns) {
        V sums[N][1];
        TEMPRA_UNROLL
        for (int x = 0; x < N; ++x) sums[x][0] = results[x] + bias;
        finish(sums, sink, true, kLanes);
        continue;
      }
      TEMPRA_UNROLL
      for (int x = 0; x < N; ++x) {
        V sum[1][1] = {{results[x] + bias}};
        if (pixel + x < pixels) finish(sum, sink.at(x, 0), true, columns - i);
      }
    }
  }
}

template <int N>
constexpr WinogradTransforms kWinograd = {winograd_weights<N>, winograd_input<N>,
                                          winograd_fold_rows<N>, winograd_write_line<N>};

}  // namespace tempra::cpu::TEMPRA_ISA
HWY_AFTER_NAMESPACE();
