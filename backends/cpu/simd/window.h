// Depthwise convolution and pooling, with channels along the vectors. A tile is up to four pixels
// by a few vectors, so that each weight is loaded once for several pixels.
#pragma once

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

}  // namespace tempra::cpu::TEMPRA_ISA
HWY_AFTER_NAMESPACE();
