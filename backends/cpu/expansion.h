// A 1x1 convolution that is made a few lines at a time, as the depthwise one after it needs them.
// Its result, often several times the size of its input, never leaves the cache.
#pragma once

#include "gemm.h"

namespace tempra::cpu {

class Expansion {
 public:
  /// Whether `conv` and what leads from it to `image` are no more than a Sink can do.
  static bool suits(const sdk::Region& region, const ir::Node& conv, ir::ValueId image);

  Expansion(const sdk::Region& region, const ir::Node& conv, ir::ValueId image);

  const Panels& weights() const { return weights_; }

  /// The lines [begin, end) of one image, as a thread holds them.
  struct Lines {
    int64_t image = -1;
    int64_t begin = 0;
    int64_t end = 0;
  };

  /// An expansion at fixed sizes.
  struct Band {
    /// Has `held` take in `needed`, and go on towards the line `limit` as far as there is room.
    /// Gives the place of its first line.
    const float* supply(const Launch& launch, int member, Lines& held, const Lines& needed,
                        int64_t limit) const;

    Array input;
    Array weights;
    Fused fused;
    int64_t depth;
    int64_t channels;
    int64_t width;
    Ints strides;  ///< Of the lines that are held, as of an image.
    int64_t capacity;
    Area area;
  };

  /// No more than `span` lines are needed at once.
  Band bind(Schedule& schedule, int64_t span) const;

 private:
  Shape input_shape_;
  int64_t channels_;
  Operand input_;
  Panels weights_;
  Fused fused_;
};

}  // namespace tempra::cpu
