// Depthwise convolution and pooling, with channels along the vectors. A tile is up to four pixels
// by a few vectors, so that each weight is loaded once for several pixels.
#pragma once

#include <algorithm>

#include "simd/vector.h"

HWY_BEFORE_NAMESPACE();
namespace tempra::cpu::TEMPRA_ISA {

enum class Window { depthwise, sum, max };

template <Window Kind, int Rows, int Vectors>
HWY_INLINE void slide_tile(const WindowRun& run, int64_t pixel, int64_t channel, int64_t tail) {
  Sink sink = run.sink.at(pixel, channel);
  V sums[Rows][Vectors];
  TEMPRA_EACH_SUM {
    sums[r][v] = Kind == Window::max    ? splat(-INFINITY)
                 : sink.bias != nullptr ? load(sink.bias + v * kLanes, tail)
                                        : zero();
  }
  const float* input = run.input + pixel * run.pixel_step + channel;
  for (const Tap* tap = run.taps; tap != run.taps_end; ++tap) {
    TEMPRA_EACH_SUM {
      V x = load(input + tap->input + r * run.pixel_step + v * kLanes, tail);
      if constexpr (Kind == Window::depthwise) {
        V weight = load(run.weights + tap->weight + channel + v * kLanes, tail);
        sums[r][v] = hn::MulAdd(x, weight, sums[r][v]);
      } else {
        sums[r][v] = Kind == Window::max ? maximum(sums[r][v], x) : sums[r][v] + x;
      }
    }
  }
  if (Kind == Window::max && sink.bias != nullptr) {
    TEMPRA_EACH_SUM sums[r][v] += load(sink.bias + v * kLanes, tail);
  }
  finish(sums, sink, true, tail);
}

template <Window Kind, int Rows, int Vectors>
HWY_NOINLINE void slide_pixels(const WindowRun& given, int64_t pixel) {
  const WindowRun run = given;  // Stores cannot change a copy.
  int64_t channel = 0;
  for (; channel + Vectors * kLanes <= run.channels; channel += Vectors * kLanes) {
    slide_tile<Kind, Rows, Vectors>(run, pixel, channel, kLanes);
  }
  for (; channel < run.channels; channel += kLanes) {
    slide_tile<Kind, Rows, 1>(run, pixel, channel, run.channels - channel);
  }
}

template <Window Kind>
void slide(const WindowRun& run) {
  int64_t pixel = 0;
  for (; pixel + 4 <= run.pixels; pixel += 4) slide_pixels<Kind, 4, 2>(run, pixel);
  for (; pixel + 2 <= run.pixels; pixel += 2) slide_pixels<Kind, 2, 4>(run, pixel);
  if (pixel < run.pixels) slide_pixels<Kind, 1, 4>(run, pixel);
}

/// One vector of channels for a few pixels of a line. Each input is loaded once for all the windows
/// that hold it. Bit i of `inside` says whether the tile's column i lies inside the input.
template <int Width, int Stride>
HWY_INLINE void depthwise_tile(const DepthwiseLine& line, int64_t pixel, int64_t channel,
                               int64_t tail, uint32_t inside) {
  constexpr int Rows = DepthwiseLine::kLeastPixels;
  const WindowRun& run = line.run;
  Sink sink = run.sink.at(pixel, channel);
  V sums[Rows][1];
  V bias = sink.bias != nullptr ? load(sink.bias, tail) : zero();
  TEMPRA_UNROLL
  for (auto& sum : sums) sum[0] = bias;
  int64_t corner = (line.start + pixel * Stride) * run.pixel_step + channel;
  for (const Tap* tap = run.taps; tap != run.taps_end; ++tap) {
    V weights[Width];
    TEMPRA_UNROLL
    for (int k = 0; k < Width; ++k)
      weights[k] = load(run.weights + tap->weight + k * line.weight_step + channel);
    const float* input = run.input + (corner + tap->input);
    _Pragma("GCC unroll 24") for (int i = 0; i < (Rows - 1) * Stride + Width;
                                  ++i, input += run.pixel_step) {
      asm("" : "+r"(input));  // Or GCC keeps every column's offset, on the stack.
      if ((inside >> i & 1) == 0) continue;
      V x = load(input, tail);
      TEMPRA_UNROLL
      for (int k = i % Stride; k < Width; k += Stride) {
        int r = (i - k) / Stride;
        if (k <= i && r < Rows) sums[r][0] = hn::MulAdd(x, weights[k], sums[r][0]);
      }
    }
  }
  finish(sums, sink, true, tail);
}

template <int Width, int Stride>
void depthwise_line(const DepthwiseLine& given) {
  constexpr int kPixels = DepthwiseLine::kLeastPixels;
  constexpr int kSpan = (kPixels - 1) * Stride + Width;
  const DepthwiseLine line = given;
  int64_t channels = line.run.channels;
  for (int64_t next = 0; next < line.run.pixels; next += kPixels) {
    int64_t pixel = std::min(next, line.run.pixels - kPixels);  // The last tile may overlap.
    int64_t start = line.start + pixel * Stride;
    auto first = static_cast<int>(std::clamp<int64_t>(-start, 0, kSpan));
    auto end = static_cast<int>(std::clamp<int64_t>(line.width - start, first, kSpan));
    uint32_t inside = (1u << end) - (1u << first);
    int64_t channel = 0;
    if (end - first == kSpan) {
      for (; channel + kLanes <= channels; channel += kLanes)
        depthwise_tile<Width, Stride>(line, pixel, channel, kLanes, ~0u);
    }
    for (; channel + kLanes <= channels; channel += kLanes)
      depthwise_tile<Width, Stride>(line, pixel, channel, kLanes, inside);
    if (channel < channels)
      depthwise_tile<Width, Stride>(line, pixel, channel, (channels - channel) % kLanes, inside);
  }
}

inline DepthwiseFunction find_depthwise(int64_t window, int64_t stride) {
  if (stride > 2) return nullptr;
  switch (window) {
    case 3: return stride == 1 ? depthwise_line<3, 1> : depthwise_line<3, 2>;
    case 5: return stride == 1 ? depthwise_line<5, 1> : depthwise_line<5, 2>;
    case 7: return stride == 1 ? depthwise_line<7, 1> : nullptr;
    default: return nullptr;
  }
}

}  // namespace tempra::cpu::TEMPRA_ISA
HWY_AFTER_NAMESPACE();
