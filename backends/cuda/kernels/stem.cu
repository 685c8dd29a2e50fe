// A convolution of an image of at most 4 channels, as in a network's first layer, on tensor cores.
// It computes the image in place, from any layout and type, and has any epilogue.
//
// A block takes TILE_H x TILE_W results. It puts the patch under them in shared memory, 4 channels
// to a pixel, so that a step of the depth is 4 taps and each lane of a quad reads one of them. Its
// WARPS take turns at SLABS x 16 results by 32 columns. Weights are packed as
// [32 columns][step][2][lane][16 bytes], so that a thread's sums are 8 neighbouring columns.
//
// Defined by the caller: the names above, CHANNELS, COLUMNS, TAPS_, STRIDE_, DILATION_ and PAD_ for
// H and W, SIZES, element(), and the epilogue.

constexpr int kTaps = TAPS_H * TAPS_W, kSteps = (kTaps + 3) / 4;
constexpr int kThreads = WARPS * 32;
constexpr int kSpanH = (TILE_H - 1) * STRIDE_H + (TAPS_H - 1) * DILATION_H + 1;
constexpr int kSpanW = (TILE_W - 1) * STRIDE_W + (TAPS_W - 1) * DILATION_W + 1;
constexpr int kPixels = kSpanH * kSpanW;
constexpr int kColumnGroups = (COLUMNS + 31) / 32;
constexpr int kWeightVectors = kColumnGroups * kSteps * 64;
constexpr int kResults = TILE_H * TILE_W;
constexpr int kTurns = (kResults + SLABS * 16 - 1) / (SLABS * 16) * kColumnGroups;

KERNEL(kThreads) run(const uint4* __restrict__ packed, PARAMETERS) {
  SIZES;  // height, width, result_height, result_width
  extern __shared__ uint4 weights[];
  uint2* patch = (uint2*)(weights + kWeightVectors);
  const int across = (result_width + TILE_W - 1) / TILE_W;
  const int down = (result_height + TILE_H - 1) / TILE_H;
  const int first_w = blockIdx.x % across * TILE_W, first_h = blockIdx.x / across % down * TILE_H;
  const idx n = blockIdx.x / across / down;

  for (int i = threadIdx.x; i < kWeightVectors; i += kThreads) {
    copy_async(shared_address(weights + i), packed + i, true);
  }
  commit_copies();
  RELEASE_NEXT();
  AWAIT_INPUTS();

  constexpr int kPasses = (kPixels + kThreads - 1) / kThreads;
  constexpr int kBatch = (kPasses + (kPasses + 11) / 12 - 1) / ((kPasses + 11) / 12);
  _Pragma("unroll 1") for (int first = threadIdx.x; first < kPixels; first += kBatch * kThreads) {
    // Every load is made, within the image, so that they are all in flight together.
    float pixels[kBatch][4] = {};
    bool inside[kBatch];
    UNROLL for (int i = 0; i < kBatch; ++i) {
      const int place = min(first + i * kThreads, kPixels - 1);
      const int h = first_h * STRIDE_H - PAD_H + place / kSpanW;
      const int w = first_w * STRIDE_W - PAD_W + place % kSpanW;
      const int near_h = max(min(h, height - 1), 0), near_w = max(min(w, width - 1), 0);
      inside[i] = h == near_h && w == near_w;
      UNROLL for (int c = 0; c < CHANNELS; ++c) {
        pixels[i][c] = element(n, c, near_h, near_w, ARGUMENTS);
      }
    }
    UNROLL for (int i = 0; i < kBatch; ++i) {
      const uint2 pixel = {pack(pixels[i][0], pixels[i][1]), pack(pixels[i][2], pixels[i][3])};
      if (first + i * kThreads < kPixels) patch[first + i * kThreads] = inside[i] ? pixel : uint2{};
    }
  }
  await_copies<0>();
  BARRIER();

  const int lane = threadIdx.x % 32;
  _Pragma("unroll 1") for (int turn = threadIdx.x / 32; turn < kTurns; turn += WARPS) {
    const int group = turn % kColumnGroups, column = group * 32 + lane % 4 * 8;
    const int first = turn / kColumnGroups * SLABS * 16 + lane / 4;
    const uint2* corners[SLABS * 2];
    UNROLL for (int i = 0; i < SLABS * 2; ++i) {
      const int place = min(first + i * 8, kResults - 1);
      corners[i] = patch + place / TILE_W * STRIDE_H * kSpanW + place % TILE_W * STRIDE_W;
    }
    float sums[SLABS][4][4] = {};
    UNROLL for (int step = 0; step < kSteps; ++step) {
      // A tap past the last is zero on both sides, so that an infinite pixel gives no NaN.
      const int tap = min(step * 4 + lane % 4, kTaps - 1);
      const int offset = tap / TAPS_W * DILATION_H * kSpanW + tap % TAPS_W * DILATION_W;
      const bool real = step * 4 + 3 < kTaps || step * 4 + lane % 4 < kTaps;
      const uint4* own = weights + (group * kSteps + step) * 64 + lane;
      const uint4 low = own[0], high = own[32];
      UNROLL for (int slab = 0; slab < SLABS; ++slab) {
        const uint2 upper = real ? corners[slab * 2][offset] : uint2{};
        const uint2 lower = real ? corners[slab * 2 + 1][offset] : uint2{};
        const u32 left[4] = {upper.x, lower.x, upper.y, lower.y};
        multiply_add(sums[slab][0], left, low.x, low.y);
        multiply_add(sums[slab][1], left, low.z, low.w);
        multiply_add(sums[slab][2], left, high.x, high.y);
        multiply_add(sums[slab][3], left, high.z, high.w);
      }
    }
    Fetched fetched[SLABS * 2];
    idx rows[SLABS * 2];
    bool wanted[SLABS * 2];
    UNROLL for (int i = 0; i < SLABS * 2; ++i) {
      const int place = first + i * 8;
      const int h = first_h + place / TILE_W, w = first_w + place % TILE_W;
      wanted[i] = place < kResults && h < result_height && w < result_width && column < COLUMNS;
      rows[i] = wanted[i] ? (n * result_height + h) * result_width + w : 0;
      fetch(fetched[i], rows[i], min(column, COLUMNS - 8), ARGUMENTS);
    }
    UNROLL for (int i = 0; i < SLABS * 2; ++i) {
      float values[8];
      UNROLL for (int l = 0; l < 8; ++l) values[l] = sums[i / 2][l / 2][i % 2 * 2 + l % 2];
      if (wanted[i]) finish(values, fetched[i], rows[i], column, ARGUMENTS);
    }
  }
}
