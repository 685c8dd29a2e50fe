// A convolution of an image of at most 4 channels, as in a network's first layer, on tensor cores.
// It computes the image in place, from any layout and type, and has any epilogue. With POOL_H and
// POOL_W, a max pool follows, and the convolution's results stay in shared memory.
//
// A block takes every gridDim-th tile of TILE_H x TILE_W results. It puts the patch under a tile in
// shared memory, 4 channels to a pixel, so that a step of the depth is 4 taps and each lane of a
// quad reads one of them; the next patch is meanwhile on its way to registers. Its WARPS take turns
// at SLABS x 16 results by 32 columns. Weights are packed as [32 columns][step][2][lane][16 bytes],
// so that a thread's sums are 8 neighbouring columns.
//
// Defined by the caller: the names above, BLOCKS (to a multiprocessor), CHANNELS, COLUMNS, SIZES,
// element(), the epilogues `convolved` and `pooled`, and for H and W: TAPS_, STRIDE_, DILATION_ and
// PAD_; POOL_STRIDE_ and POOL_PAD_; and FINAL_, a tile's share of what is stored.

constexpr int kTaps = TAPS_H * TAPS_W, kSteps = (kTaps + 3) / 4;
constexpr int kThreads = WARPS * 32;
constexpr int kSpanH = (TILE_H - 1) * STRIDE_H + (TAPS_H - 1) * DILATION_H + 1;
constexpr int kSpanW = (TILE_W - 1) * STRIDE_W + (TAPS_W - 1) * DILATION_W + 1;
constexpr int kPixels = kSpanH * kSpanW, kPasses = (kPixels + kThreads - 1) / kThreads;
constexpr int kColumnGroups = (COLUMNS + 31) / 32, kVectors = COLUMNS / 8;
constexpr int kWeightVectors = kColumnGroups * kSteps * 64;
constexpr int kResults = TILE_H * TILE_W;
constexpr int kTurns = (kResults + SLABS * 16 - 1) / (SLABS * 16) * kColumnGroups;

struct Tile {
  int n, final_h, final_w;

  // Its first result of the convolution.
  FUNCTION int h() const { return final_h * POOL_STRIDE_H - POOL_PAD_H; }
  FUNCTION int w() const { return final_w * POOL_STRIDE_W - POOL_PAD_W; }
};

// A thread's pixels of a patch.
struct Pixels {
  float values[kPasses][4] = {};
  u32 inside;

  // Every load is made, within the image, so that they are all in flight together.
  FUNCTION void load(Tile tile, PARAMETERS) {
    SIZES;
    inside = 0;
    UNROLL for (int i = 0; i < kPasses; ++i) {
      const int place = min((int)threadIdx.x + i * kThreads, kPixels - 1);
      const int h = tile.h() * STRIDE_H - PAD_H + place / kSpanW;
      const int w = tile.w() * STRIDE_W - PAD_W + place % kSpanW;
      const int near_h = max(min(h, (int)height - 1), 0), near_w = max(min(w, (int)width - 1), 0);
      inside |= (h == near_h && w == near_w) << i;
      UNROLL for (int c = 0; c < CHANNELS; ++c) {
        values[i][c] = element(tile.n, c, near_h, near_w, ARGUMENTS);
      }
    }
  }

  FUNCTION void store(uint2* patch) const {
    UNROLL for (int i = 0; i < kPasses; ++i) {
      const uint2 pixel = {pack(values[i][0], values[i][1]), pack(values[i][2], values[i][3])};
      const int place = threadIdx.x + i * kThreads;
      if (place < kPixels) patch[place] = inside >> i & 1 ? pixel : uint2{};
    }
  }
};

FUNCTION void convolve(Tile tile, int turn, const uint4* weights, const uint2* patch,
                       uint4* results, PARAMETERS) {
  SIZES;
  const int lane = threadIdx.x % 32;
  const int group = turn % kColumnGroups, column = group * 32 + lane % 4 * 8;
  const int first = turn / kColumnGroups * SLABS * 16 + lane / 4;
  const uint2* corners[SLABS * 2];
  UNROLL for (int i = 0; i < SLABS * 2; ++i) {
    const int place = min(first + i * 8, kResults - 1);
    corners[i] = patch + place / TILE_W * STRIDE_H * kSpanW + place % TILE_W * STRIDE_W;
  }
  float sums[SLABS][4][4] = {};
  UNROLL for (int step = 0; step < kSteps; ++step) {
    auto offset_of = [&](int tap) {
      tap = tap < kTaps ? tap : 0;
      return tap / TAPS_W * DILATION_H * kSpanW + tap % TAPS_W * DILATION_W;
    };
    // Most steps lie along one row, and then share one address.
    const bool straight = step * 4 % TAPS_W + 3 < TAPS_W;
    const int offset =
        straight ? offset_of(step * 4) + lane % 4 * DILATION_W : offset_of(step * 4 + lane % 4);
    // A tap past the last is zero on both sides, so that an infinite pixel gives no NaN.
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
  convolved::Fetched fetched[SLABS * 2];
  idx rows[SLABS * 2];
  bool wanted[SLABS * 2];
  UNROLL for (int i = 0; i < SLABS * 2; ++i) {
    const int place = first + i * 8;
    const int h = tile.h() + place / TILE_W, w = tile.w() + place % TILE_W;
    wanted[i] = place < kResults && column < COLUMNS && h >= 0 && h < result_height && w >= 0 &&
                w < result_width;
    rows[i] = wanted[i] ? (tile.n * result_height + h) * result_width + w : 0;
    convolved::fetch(fetched[i], rows[i], min(column, COLUMNS - 8), ARGUMENTS);
  }
  UNROLL for (int i = 0; i < SLABS * 2; ++i) {
    float v[8];
    UNROLL for (int l = 0; l < 8; ++l) v[l] = sums[i / 2][l / 2][i % 2 * 2 + l % 2];
    if (wanted[i]) convolved::finish(v, fetched[i], rows[i], column, ARGUMENTS);
#ifdef POOL_H
    const u32 lowest = pack(FLOAT_BITS(0xff800000), FLOAT_BITS(0xff800000));
    if (first + i * 8 < kResults && column < COLUMNS) {
      results[(first + i * 8) * kVectors + column / 8] =
          wanted[i] ? uint4{pack(v[0], v[1]), pack(v[2], v[3]), pack(v[4], v[5]), pack(v[6], v[7])}
                    : uint4{lowest, lowest, lowest, lowest};
    }
#endif
  }
}

#ifdef POOL_H
FUNCTION void pool(Tile tile, const uint4* results, PARAMETERS) {
  SIZES;
  for (int item = threadIdx.x; item < FINAL_H * FINAL_W * kVectors; item += kThreads) {
    const int vector = item % kVectors, i = item / kVectors / FINAL_W,
              j = item / kVectors % FINAL_W;
    if (tile.final_h + i >= final_height || tile.final_w + j >= final_width) continue;
    const idx row = (tile.n * final_height + tile.final_h + i) * final_width + tile.final_w + j;
    pooled::Fetched fetched;
    pooled::fetch(fetched, row, vector * 8, ARGUMENTS);
    const uint4* corner =
        results + (i * POOL_STRIDE_H * TILE_W + j * POOL_STRIDE_W) * kVectors + vector;
    u32 most[4];
    UNROLL for (int tap = 0; tap < POOL_H * POOL_W; ++tap) {
      const uint4 some = corner[(tap / POOL_W * TILE_W + tap % POOL_W) * kVectors];
      const u32 pairs[4] = {some.x, some.y, some.z, some.w};
      UNROLL for (int k = 0; k < 4; ++k) {
        if (tap == 0)
          most[k] = pairs[k];
        else
          asm("max.NaN." ELEMENT_NAME "x2 %0, %0, %1;" : "+r"(most[k]) : "r"(pairs[k]));
      }
    }
    float values[8];
    UNROLL for (int l = 0; l < 8; ++l) values[l] = DECODE(most[l / 2] >> l % 2 * 16);
    pooled::finish(values, fetched, row, vector * 8, ARGUMENTS);
  }
}
#endif

extern "C" __global__ void __launch_bounds__(kThreads, BLOCKS)
    run(const uint4* __restrict__ packed, int tiles, PARAMETERS) {
  SIZES;  // The height and width of the image, of the convolution's result and of the final one.
  extern __shared__ uint4 weights[];
  uint2* patch = (uint2*)(weights + kWeightVectors);
  uint4* results = weights + kWeightVectors + (kPixels + 1) / 2;
  const int across = (final_width + FINAL_W - 1) / FINAL_W;
  const int down = (final_height + FINAL_H - 1) / FINAL_H;
  auto tile_at = [&](int i) {
    return Tile{i / across / down, i / across % down * FINAL_H, i % across * FINAL_W};
  };

  for (int i = threadIdx.x; i < kWeightVectors; i += kThreads) {
    copy_async(shared_address(weights + i), packed + i, true);
  }
  commit_copies();
  RELEASE_NEXT();
  AWAIT_INPUTS();
  Pixels pixels;
  pixels.load(tile_at(blockIdx.x), ARGUMENTS);
  await_copies<0>();
  _Pragma("unroll 1") for (int i = blockIdx.x; i < tiles; i += gridDim.x) {
    pixels.store(patch);
    BARRIER();
    if (i + gridDim.x < tiles) pixels.load(tile_at(i + gridDim.x), ARGUMENTS);
    _Pragma("unroll 1") for (int turn = threadIdx.x / 32; turn < kTurns; turn += WARPS) {
      convolve(tile_at(i), turn, weights, patch, results, ARGUMENTS);
    }
    BARRIER();
#ifdef POOL_H
    pool(tile_at(i), results, ARGUMENTS);
#endif
  }
}
