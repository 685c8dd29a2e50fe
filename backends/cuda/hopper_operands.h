// How Hopper's product kernels read their left operand.
#pragma once

#include <optional>

#include "cuda/hopper_tiling.h"
#include "cuda/window.h"

namespace tempra::cuda {

/// A matmul or convolution as rows of windows.
struct Windows {
  const ir::Node* anchor = nullptr;
  int64_t element = 2;  ///< In bytes.
  Dim rows;
  int64_t columns = 0;
  int64_t channels = 0;  ///< The elements of one tap.
  bool slides = false;   ///< False for a plain matrix, which has one tap.
  Window window;
  std::array<Dim, 2> result;
  /// Nonzero where an image of few channels is first copied, padded to this many, so that a
  /// window's columns and a stride's worth of its rows lie together as one wide tap.
  int64_t folded_channels = 0;
  /// Nonzero for a convolution in narrow groups of this many channels, in and out. A tile is then a
  /// step wide and reads only the channels at its own place, with zeros between the groups.
  int64_t group_width = 0;
  /// The anchor's own, or the bytes of a quantized product.
  std::array<ir::ValueId, 2> operands{};

  /// Nothing where the kernel cannot take the anchor.
  static std::optional<Windows> of(const sdk::Region& region, const ir::Node& anchor);

  /// Elements in the 16 bytes that the copy engine aligns to, and in a step of the depth.
  int64_t vector() const { return 16 / element; }
  int64_t step() const { return 128 / element; }
  int64_t steps() const {
    return window.taps[0] * window.taps[1] * ((channels + step() - 1) / step());
  }
  /// The rows at these sizes. It fails where they are too many for a kernel.
  int64_t count_rows(Symbols symbols) const;
  /// The macros for the geometry, and kernels/hopper_left.cuh.
  std::string source() const;
};

/// The left operand in memory: (batch, height, width), each a run of `channels` elements.
struct Image {
  sdk::View view;
  Shape sizes;
};

/// Adds the step that copies the left operand, where it needs one.
Image place_left(Recipe& recipe, const Windows& windows);

/// A kernel's arguments for its left operand.
struct HopperLaunch {
  HopperLaunch(const Windows& windows, const Image& image, int tile_rows, const Call& call,
               Symbols symbols);

  CUtensorMap map{};
  char* start = nullptr;
  std::array<int, 3> sizes{};
};

}  // namespace tempra::cuda
