// The vector kernels, as a table of functions. simd/ fills one for each instruction set.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "ir/ops.h"

namespace tempra::cpu {

/// Rows and columns of elements. Steps are in elements, and 0 repeats one.
struct Strided {
  void* data = nullptr;
  int64_t row_step = 0;
  int64_t column_step = 1;

  template <typename T>
  T* row(int64_t index) const {
    return static_cast<T*>(data) + index * row_step;
  }
};

/// A scalar function over a block. The column steps are 0 or 1 in the operands, and 1 in `to`,
/// which may be one of them.
using MapFunction = void (*)(const Strided* operands, Strided to, int64_t rows, int64_t columns);

struct Activation {
  enum Kind {
    none,
    clamp,  ///< x within [low, high].
    gate,   ///< x times (x * scale + shift within [low, high]), as in hard swish.
  };
  Kind kind = none;
  float low = 0;
  float high = 0;
  float scale = 1;
  float shift = 0;
};

/// Where a tile's sums go, and what is done to them while they are still in registers.
struct Sink {
  float* data = nullptr;
  int64_t step = 0;
  const float* bias = nullptr;      ///< One for each column, or null.
  const float* residual = nullptr;  ///< One for each element, or null.
  int64_t residual_step = 0;
  const Activation* activation = nullptr;

  Sink at(int64_t row, int64_t column) const {
    return {data + row * step + column,
            step,
            bias != nullptr ? bias + column : nullptr,
            residual != nullptr ? residual + row * residual_step + column : nullptr,
            residual_step,
            activation};
  }
};

/// `depth` adjacent terms of a row of A, from `offset` on.
struct Segment {
  int64_t offset;
  int64_t depth;
};

/// Rows of A, read in place, times one panel of B, in tiles of one shape.
struct ProductStrip {
  const float* const* rows;
  int64_t tiles;
  const Segment* segments;
  const Segment* segments_end;
  const float* panel;  ///< For each term, one value for each column of the tile.
  Sink sink;
  bool first;  ///< The sums start from the bias, not from what the sink holds.
  bool last;   ///< The residual and the activation apply.
  /// Memory to bring into the second-level cache meanwhile: one line for every four terms.
  const char* prefetch = nullptr;
  int64_t prefetch_step = 0;
};

using ProductFunction = void (*)(const ProductStrip& strip);

/// The registers that a product's tile fills.
struct TileShape {
  int rows;
  int vectors;
};

/// A place in a sliding window that lies inside the input.
struct Tap {
  int64_t input;
  int64_t weight;
};

/// Neighbouring output pixels that have the same taps. Channels are adjacent in memory.
struct WindowRun {
  const float* input;
  int64_t pixel_step;
  const float* weights;  ///< Null for pooling.
  const Tap* taps;
  const Tap* taps_end;
  int64_t pixels;
  int64_t channels;
  Sink sink;
};

using WindowFunction = void (*)(const WindowRun& run);

/// One query's running softmax, over the keys seen so far.
struct RunningSoftmax {
  float max;
  float sum;
};

/// Rows of packed weights that share their scales and zeros; see ir::Op::unpack.
struct PackedRows {
  const uint8_t* codes;  ///< Of the matrix's first row.
  int64_t step;
  int bits;
  int64_t begin;
  int64_t end;
  int64_t columns;
  const float* scales;  ///< Both are filled up to whole vectors, with 0.
  const float* zeros;
};

struct Simd {
  static constexpr int kMostRows = 8;
  static constexpr int kMostVectors = 4;

  std::string_view name;
  int lanes;
  std::array<TileShape, 2> shapes;  ///< The usual best first.

  /// Null where only the scalar version exists. Bools are floats, 0 or 1.
  MapFunction (*map)(ir::Opcode fn);
  /// Any column step in `from`, and 1 in `to`.
  void (*copy)(Strided from, Strided to, int64_t rows, int64_t columns);
  /// Null where the processor does not convert float16.
  void (*from_float16)(const uint16_t* from, float* to, int64_t count);
  void (*to_float16)(const float* from, uint16_t* to, int64_t count);

  /// For any tile that fits within one of `shapes`, by its rows and vectors less 1.
  std::array<std::array<ProductFunction, kMostVectors>, kMostRows> product;
  /// Writes each row in whole vectors.
  void (*unpack)(const PackedRows& rows, float* to);
  WindowFunction depthwise;
  WindowFunction window_sum;
  WindowFunction window_max;

  /// Multiplies `rows` rows in tiles of at most this shape. It sets the strip's `tiles`.
  void multiply(ProductStrip strip, int64_t rows, TileShape most) const;

  float (*sum)(const float* row, int64_t count);
  float (*max)(const float* row, int64_t count);
  float (*min)(const float* row, int64_t count);
  void (*softmax)(float* row, int64_t count);
  void (*normalize)(float* row, int64_t count, float epsilon, bool center);
  /// Replaces each score by exp(scale * score + mask - state.max), with the state brought up to
  /// date first. Gives the factor by which earlier results must shrink. `mask` may be null.
  float (*weigh_scores)(float* scores, const float* mask, int64_t count, float scale,
                        RunningSoftmax& state);
  void (*scale)(float* row, int64_t count, float factor);
};

/// The best kernels that this processor runs, up to the instruction set `limit` if it is not
/// empty. The first call chooses for the whole process.
const Simd& simd(std::string_view limit = {});

// For simd() alone: each needs its instruction set.
Simd kernels_avx512();
Simd kernels_avx2();
Simd kernels_baseline();

}  // namespace tempra::cpu
