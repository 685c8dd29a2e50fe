// result[rows, COLUMNS] = left[rows, DEPTH] weights, where the weights stay codes of BITS bits with
// a scale and a zero for each BLOCK along the depth. With few rows, reading them is all the work.
//
// A block makes TILE_ROWS x 32 results, and its WARPS share the depth in groups of 32. The weights
// are the tensor cores' tall operand, so 8 rows fill the other. They multiply code - zero, and the
// scale goes on each group's sum in float32. A thread has 4 neighbouring columns and, of each
// group, the 8 neighbouring terms that it reads from `left` as one vector.
//
// The codes are packed as [32 columns][group][word][lane][column]. A word has 8 or 4 of the terms,
// the even ones in its lower half.
//
// Defined by the caller: the names above; ORIGIN, the bits of a number whose last bit counts 1;
// scale_at() and zero_at(), of SCALES and ZEROS rows and columns; and the epilogue.

constexpr int kGroups = DEPTH / 32;
constexpr int kWords = BITS / 4;
constexpr int kSlabs = TILE_ROWS / 8;
constexpr int kTilesAcross = (COLUMNS + 31) / 32;
constexpr int kAhead = kSlabs > 2 ? 2 : 4;

FUNCTION u32 subtract(u32 pair, u32 other) {
  asm("fma.rn." ELEMENT_NAME "x2 %0, %1, %2, %0;" : "+r"(pair) : "r"(other), "r"(pack(-1, -1)));
  return pair;
}

struct Group {
  u32 codes[kWords][4];
  float scales[4], zeros[4];

  FUNCTION void fetch(const uint4* __restrict__ from, int group, int column, PARAMETERS) {
    constexpr int kScales[] = SCALES, kZeros[] = ZEROS;
    const int block = group * 32 / BLOCK;
    UNROLL for (int word = 0; word < kWords; ++word) {
      const uint4 it = from[(group * kWords + word) * 32];
      codes[word][0] = it.x, codes[word][1] = it.y, codes[word][2] = it.z, codes[word][3] = it.w;
    }
    UNROLL for (int c = 0; c < 4; ++c) {
      scales[c] = scale_at(kScales[0] > 1 ? block : 0, kScales[1] > 1 ? column + c : 0, ARGUMENTS);
      zeros[c] = zero_at(kZeros[0] > 1 ? block : 0, kZeros[1] > 1 ? column + c : 0, ARGUMENTS);
    }
  }

  // The terms 2 i and 2 i + 1 of a column, less their zero.
  FUNCTION u32 pair(int c, int i) const {
    constexpr u32 kOrigins = ORIGIN * 0x10001u, kMasks = ((1 << BITS) - 1) * 0x10001u;
    const u32 bits = codes[i * BITS / 16][c] >> i * BITS % 16 & kMasks;
    return subtract(subtract(bits | kOrigins, kOrigins), pack(zeros[c], zeros[c]));
  }
};

extern "C" __global__ void __launch_bounds__(WARPS * 32)
    run(const u16* left, const uint4* __restrict__ weights, PARAMETERS) {
  SIZES;
  extern __shared__ float4 parts[];  // [warp][slab][row of a pair][lane]
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int tile = blockIdx.x % kTilesAcross, first_row = blockIdx.x / kTilesAcross * TILE_ROWS;
  const int column = tile * 32 + lane / 4 * 4, near_column = min(column, COLUMNS - 4);
  weights += (i64)tile * kGroups * kWords * 32 + lane;
  Group coming[kAhead];
  UNROLL for (int i = 0; i < kAhead; ++i) coming[i].fetch(
      weights, min(warp + i * WARPS, kGroups - 1), near_column, ARGUMENTS);
  RELEASE_NEXT();
  AWAIT_INPUTS();

  float sums[kSlabs][2][4] = {};
  for (int first = warp; first < kGroups; first += kAhead * WARPS) {
    UNROLL for (int i = 0; i < kAhead; ++i) {
      const int group = first + i * WARPS;
      if (group >= kGroups) break;
      const Group own = coming[i];
      if (group + kAhead * WARPS < kGroups)
        coming[i].fetch(weights, group + kAhead * WARPS, near_column, ARGUMENTS);
      UNROLL for (int c = 0; c < 4; c += 2) {
        const u32 early[4] = {own.pair(c, 0), own.pair(c + 1, 0), own.pair(c, 1),
                              own.pair(c + 1, 1)};
        const u32 late[4] = {own.pair(c, 2), own.pair(c + 1, 2), own.pair(c, 3),
                             own.pair(c + 1, 3)};
        UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
          const i64 row = min(first_row + slab * 8 + lane / 4, (int)rows - 1);
          const uint4 terms = *(const uint4*)(left + row * row_stride + group * 32 + lane % 4 * 8);
          float part[4] = {};
          multiply_add(part, early, terms.x, terms.y);
          multiply_add(part, late, terms.z, terms.w);
          UNROLL for (int e = 0; e < 4; ++e) sums[slab][e % 2][c + e / 2] +=
              part[e] * own.scales[c + e / 2];
        }
      }
    }
  }

  UNROLL for (int i = 0; i < kSlabs * 2; ++i) {
    const float* it = sums[i / 2][i % 2];
    parts[(warp * kSlabs * 2 + i) * 32 + lane] = make_float4(it[0], it[1], it[2], it[3]);
  }
  __syncthreads();
  for (int i = warp; i < kSlabs * 2; i += WARPS) {
    const int row = first_row + i / 2 * 8 + lane % 4 * 2 + i % 2;
    if (row >= rows || column >= COLUMNS) continue;
    Fetched fetched;
    fetch(fetched, row, column, ARGUMENTS);
    float values[4] = {};
    UNROLL for (int other = 0; other < WARPS; ++other) {
      const float4 it = parts[(other * kSlabs * 2 + i) * 32 + lane];
      values[0] += it.x, values[1] += it.y, values[2] += it.z, values[3] += it.w;
    }
    finish(values, fetched, row, column, ARGUMENTS);
  }
}
