// A 1x1 convolution of few channels and the depthwise one after it, for 16-bit types on capability
// 8.0 and later. The wide image between the two stays in shared memory.
//
// A block takes 32 channels of TILE_H x TILE_W results. Its warps expand the patch under them, 16
// pixels at a time, with both operands read straight into the tensor cores' registers: the order
// along the depth does not matter. Then a thread takes 4 channels of STRIP results in a row.
//
// Defined by the caller: the names above, DEPTH, CHANNELS, SIZES, TAPS_, STRIDE_, DILATION_ and
// PAD_ for H and W, and the epilogues `expanded` and `filtered`.

constexpr int kThreads = 256, kWarps = kThreads / 32;
constexpr int kChunks = (DEPTH + 31) / 32, kSlices = (CHANNELS + 31) / 32;
constexpr int kSpanH = (TILE_H - 1) * STRIDE_H + (TAPS_H - 1) * DILATION_H + 1;
constexpr int kSpanW = (TILE_W - 1) * STRIDE_W + (TAPS_W - 1) * DILATION_W + 1;
constexpr int kStripSpan = (STRIP - 1) * STRIDE_W + (TAPS_W - 1) * DILATION_W + 1;
constexpr int kPixels = kSpanH * kSpanW;
constexpr int kTurns = (kPixels + kWarps * 16 - 1) / (kWarps * 16);

FUNCTION float lane_of(uint2 four, int l) {
  return DECODE((l < 2 ? four.x : four.y) >> l % 2 * 16);
}

KERNEL(kThreads)
run(const uint4* image, const uint4* __restrict__ weights, const uint2* __restrict__ filters,
    PARAMETERS) {
  SIZES;  // height, width, result_height, result_width
  __shared__ uint4 patch[kPixels * 4];
  const int lane = threadIdx.x % 32, quad = lane / 4, place = lane % 4;
  const int across = (result_width + TILE_W - 1) / TILE_W;
  const int down = (result_height + TILE_H - 1) / TILE_H;
  const int slice = blockIdx.x % kSlices * 32, tile = blockIdx.x / kSlices;
  const int first_w = tile % across * TILE_W, first_h = tile / across % down * TILE_H;
  const idx n = tile / across / down;

  // Product j has the columns that leave a thread with 8 neighbours.
  uint4 right[kChunks][4] = {};
  UNROLL for (int i = 0; i < kChunks * 4; ++i) {
    const int column = min(slice + quad / 2 * 8 + i % 4 * 2 + quad % 2, CHANNELS - 1);
    const int vector = i / 4 * 4 + place;
    if (vector < DEPTH / 8) right[i / 4][i % 4] = weights[column * (DEPTH / 8) + vector];
  }
  const int channel = slice + threadIdx.x % 8 * 4, near_channel = min(channel, CHANNELS - 4);
  uint2 taps[TAPS_H * TAPS_W];
  UNROLL for (int t = 0; t < TAPS_H * TAPS_W; ++t) taps[t] =
      filters[(t * CHANNELS + near_channel) / 4];
  RELEASE_NEXT();
  AWAIT_INPUTS();

  const int column = min(slice + place * 8, CHANNELS - 8);
  uint4 left[kTurns][2][kChunks] = {};
  expanded::Fetched fetched[kTurns][2];
  idx rows[kTurns][2];  // -1 in the padding.
  auto pixel_of = [&](int i) {
    return (i / 2 * kWarps + threadIdx.x / 32) * 16 + i % 2 * 8 + quad;
  };
  UNROLL for (int i = 0; i < kTurns * 2; ++i) {
    const int h = first_h * STRIDE_H - PAD_H + (int)pixel_of(i) / kSpanW;
    const int w = first_w * STRIDE_W - PAD_W + (int)pixel_of(i) % kSpanW;
    const bool inside = pixel_of(i) < kPixels && h >= 0 && h < height && w >= 0 && w < width;
    const idx row = rows[i / 2][i % 2] = inside ? (n * height + h) * width + w : -1;
    UNROLL for (int c = 0; c < kChunks; ++c) {
      if (inside && c * 4 + place < DEPTH / 8) {
        left[i / 2][i % 2][c] = image[row * (DEPTH / 8) + c * 4 + place];
      }
    }
    expanded::fetch(fetched[i / 2][i % 2], inside ? row : 0, column, ARGUMENTS);
  }
  UNROLL for (int turn = 0; turn < kTurns; ++turn) {
    if (pixel_of(turn * 2) - quad >= kPixels) break;
    float sums[4][4] = {};
    UNROLL for (int c = 0; c < kChunks; ++c) {
      const uint4 upper = left[turn][0][c], lower = left[turn][1][c];
      const u32 low[4] = {upper.x, lower.x, upper.y, lower.y};
      const u32 high[4] = {upper.z, lower.z, upper.w, lower.w};
      UNROLL for (int j = 0; j < 4; ++j) {
        multiply_add(sums[j], low, right[c][j].x, right[c][j].y);
        multiply_add(sums[j], high, right[c][j].z, right[c][j].w);
      }
    }
    UNROLL for (int half = 0; half < 2; ++half) {
      uint4 packed = {};
      if (rows[turn][half] >= 0 && slice + place * 8 < CHANNELS) {
        float v[8];
        UNROLL for (int l = 0; l < 8; ++l) v[l] = sums[l / 2][half * 2 + l % 2];
        expanded::finish(v, fetched[turn][half], rows[turn][half], column, ARGUMENTS);
        packed = {pack(v[0], v[1]), pack(v[2], v[3]), pack(v[4], v[5]), pack(v[6], v[7])};
      }
      if (pixel_of(turn * 2 + half) < kPixels)
        patch[pixel_of(turn * 2 + half) * 4 + place] = packed;
    }
  }
  BARRIER();

  for (int strip = threadIdx.x / 8; strip < TILE_H * TILE_W / STRIP; strip += kThreads / 8) {
    const int i = strip * STRIP / TILE_W, j = strip * STRIP % TILE_W;
    if (first_h + i >= result_height || channel >= CHANNELS) break;
    auto row_of = [&](int k) {
      return (n * result_height + first_h + i) * result_width +
             min((idx)(first_w + j + k), result_width - 1);
    };
    filtered::Fetched more[STRIP];
    UNROLL for (int k = 0; k < STRIP; ++k) filtered::fetch(more[k], row_of(k), channel, ARGUMENTS);
    const uint2* corner =
        (const uint2*)patch + (i * STRIDE_H * kSpanW + j * STRIDE_W) * 8 + threadIdx.x % 8;
    float sums[STRIP][4] = {};
    UNROLL for (int r = 0; r < TAPS_H; ++r) {
      uint2 line[kStripSpan];
      UNROLL for (int x = 0; x < kStripSpan; ++x) line[x] =
          corner[(r * DILATION_H * kSpanW + x) * 8];
      UNROLL for (int t = 0; t < TAPS_W * STRIP * 4; ++t) {
        const int s = t / (STRIP * 4), k = t / 4 % STRIP, l = t % 4;
        sums[k][l] = fmaf(lane_of(line[k * STRIDE_W + s * DILATION_W], l),
                          lane_of(taps[r * TAPS_W + s], l), sums[k][l]);
      }
    }
    UNROLL for (int k = 0; k < STRIP; ++k) {
      if (first_w + j + k < result_width) {
        filtered::finish(sums[k], more[k], row_of(k), channel, ARGUMENTS);
      }
    }
  }
}
