// The left operand of Hopper's product kernels: a matrix, or with TAPS_H and TAPS_W a convolution's
// windows, gathered by the copy engine. Its depth comes in STEPS of 128 bytes. With GROUPED, a tile
// reads only the channels that have its own columns' numbers.

constexpr int kStep = 128 / ELEMENT_BYTES;

struct Sizes {
  int rows, height, width;  // The last two are those of a convolution's result.
};

// The rows of one tile.
struct LeftRows {
  int row, channel, n, h, w;

  FUNCTION LeftRows(int first, int column, Sizes sizes) : row(first), channel(0) {
#ifdef GROUPED
    channel = column;
#endif
#ifdef TAPS_H
    const int line = row / sizes.width;
    n = line / sizes.height;
    w = (row - line * sizes.width) * STRIDE_W - PAD_W;
    h = (line - n * sizes.height) * STRIDE_H - PAD_H;
#endif
  }

  FUNCTION void copy(u32 to, const TensorMap& left, int step, u32 barrier) const {
#ifdef TAPS_H
    constexpr int kStepsPerTap = STEPS / (TAPS_H * TAPS_W);
    const int tap = step / kStepsPerTap;
    copy_taps(to, left, channel + step % kStepsPerTap * kStep, w, h, n, tap % TAPS_W * DILATION_W,
              tap / TAPS_W * DILATION_H, barrier);
#else
    copy_tile(to, left, step * kStep, row, barrier);
#endif
  }
};
