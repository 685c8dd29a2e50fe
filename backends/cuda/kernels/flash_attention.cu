// Attention in one pass over the keys, for capability 8.0 and later.
//
// A block takes 16 * WARPS queries of one head, and a warp 16 of them, whose scores, running
// maximum, running sum and result stay in registers. Keys and values come in tiles of KEYS, through
// two buffers filled by cp.async: one barrier a tile says both that this tile has arrived and that
// every warp has left the last, whose buffer is then refilled. Rows in shared memory are padded by
// 16 bytes, so ldmatrix meets no bank conflict.
//
// Defined by the caller: ELEMENT, DEPTH and VALUE_DEPTH (the head sizes, multiples of 8), WARPS,
// KEYS, CAUSAL, GUARD, and for a mask MASK_TYPE, MASK_VALUE(stored) and MASK_HAS_ROWS.

struct Operand {
  char* data;
  i64 batch, head, row, column;  // Strides in bytes.
};

struct Arguments {
  Operand q, k, v, out, mask;
  int heads, group, queries, keys;
  float scale;
};

constexpr int kRows = 16 * WARPS;
constexpr int kSteps = (DEPTH + 15) / 16;
constexpr int kValueSteps = (VALUE_DEPTH + 15) / 16;
constexpr int kPitch = kSteps * 32 + 16;
constexpr int kValuePitch = kValueSteps * 32 + 16;
constexpr int kBuffer = KEYS * (kPitch + kValuePitch);
constexpr float kLog2E = 1.4426950408889634f;
#define NEGATIVE_INFINITY FLOAT_BITS(0xff800000u)

// Copies `rows` rows from `first` on. What lies past the operand's end or its depth becomes zero.
template <int rows, int steps, int depth>
FUNCTION void fetch(u32 to, const char* from, i64 stride, int first, int end) {
  constexpr int kChunks = steps * 2;
  UNROLL for (int pass = 0; pass < (rows * kChunks + WARPS * 32 - 1) / (WARPS * 32); ++pass) {
    const int at = pass * WARPS * 32 + threadIdx.x, row = at / kChunks, chunk = at % kChunks;
    const bool valid = first + row < end && chunk * 8 < depth;
    if (rows * kChunks % (WARPS * 32) == 0 || row < rows) {
      copy_async(to + row * (steps * 32 + 16) + chunk * 16,
                 valid ? from + (first + row) * stride + chunk * 16 : from, valid);
    }
  }
}

KERNEL(WARPS * 32) run(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(16) char shared[];
  const u32 q_tile = shared_address(shared), buffers = q_tile + kRows * kPitch;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int tiles = (args.queries + kRows - 1) / kRows;
  const int first = blockIdx.x % tiles * kRows;
  const int head = blockIdx.x / tiles % args.heads, batch = blockIdx.x / tiles / args.heads;
  auto start = [&](const Operand& x, int at) { return x.data + batch * x.batch + at * x.head; };
  const char* k = start(args.k, head / args.group);
  const char* v = start(args.v, head / args.group);
  const int row = first + warp * 16 + lane / 4;  // This thread holds rows `row` and `row + 8`.
  const int lag = args.keys - args.queries;
  const int end = CAUSAL ? min(args.keys, first + kRows + lag) : args.keys;
  auto fetch_tile = [&](int key, int buffer) {
    fetch<KEYS, kSteps, DEPTH>(buffers + buffer * kBuffer, k, args.k.row, key, end);
    fetch<KEYS, kValueSteps, VALUE_DEPTH>(buffers + buffer * kBuffer + KEYS * kPitch, v, args.v.row,
                                          key, end);
    commit_copies();
  };

  RELEASE_NEXT();
  AWAIT_INPUTS();
  if (end > 0) {
    fetch<kRows, kSteps, DEPTH>(q_tile, start(args.q, head), args.q.row, first, args.queries);
    fetch_tile(0, 0);
  }

  u32 q[kSteps][4];
  float result[kValueSteps * 2][4] = {};
  float top[2] = {NEGATIVE_INFINITY, NEGATIVE_INFINITY}, total[2] = {};
  for (int key = 0, buffer = 0; key < end; key += KEYS, buffer ^= 1) {
#ifdef MASK_TYPE
    // Read before the wait, so that the two latencies overlap.
    float mask[KEYS / 8][MASK_HAS_ROWS ? 4 : 2];
    UNROLL for (int n = 0; n < KEYS / 8; ++n) {
      UNROLL for (int e = 0; e < (MASK_HAS_ROWS ? 4 : 2); ++e) {
        const int column = min(key + n * 8 + lane % 4 * 2 + e % 2, end - 1);
        const char* at = start(args.mask, head) + column * args.mask.column;
        if (MASK_HAS_ROWS) at += min(row + e / 2 * 8, args.queries - 1) * args.mask.row;
        mask[n][e] = MASK_VALUE(*(const MASK_TYPE*)at);
      }
    }
#endif
    await_copies<0>();
    __syncthreads();
    if (key + KEYS < end) fetch_tile(key + KEYS, buffer ^ 1);
    if (key == 0) {
      UNROLL for (int s = 0; s < kSteps; ++s) {
        load_matrices(q[s], q_tile + (warp * 16 + lane % 16) * kPitch + s * 32 + lane / 16 * 16);
      }
    }

    const u32 k_tile = buffers + buffer * kBuffer, v_tile = k_tile + KEYS * kPitch;
    float score[KEYS / 8][4] = {};
    UNROLL for (int s = 0; s < kSteps; ++s) {
      UNROLL for (int n = 0; n < KEYS / 8; n += 2) {
        u32 b[4];
        load_matrices(
            b, k_tile + (n * 8 + lane / 16 * 8 + lane % 8) * kPitch + s * 32 + lane / 8 % 2 * 16);
        multiply_add(score[n], q[s], b[0], b[1]);
        multiply_add(score[n + 1], q[s], b[2], b[3]);
      }
    }

    const bool ragged = key + KEYS > end || (CAUSAL && key + KEYS - 1 > first + lag);
    float highest[2] = {top[0], top[1]};
    UNROLL for (int n = 0; n < KEYS / 8; ++n) {
      UNROLL for (int e = 0; e < 4; ++e) {
        float x = score[n][e] * args.scale;
#ifdef MASK_TYPE
        x += mask[n][MASK_HAS_ROWS ? e : e % 2];
#endif
        score[n][e] = x;
      }
    }
    if (ragged) {
      UNROLL for (int n = 0; n < KEYS / 8; ++n) {
        UNROLL for (int e = 0; e < 4; ++e) {
          const int column = key + n * 8 + lane % 4 * 2 + e % 2;
          if (column >= end || (CAUSAL && column > row + e / 2 * 8 + lag))
            score[n][e] = NEGATIVE_INFINITY;
        }
      }
    }
    UNROLL for (int n = 0; n < KEYS / 8; ++n) {
      UNROLL for (int e = 0; e < 4; ++e) highest[e / 2] = fmaxf(highest[e / 2], score[n][e]);
    }
    UNROLL for (int r = 0; r < 2; ++r) {
      highest[r] = fmaxf(highest[r], SHUFFLE_XOR(highest[r], 1));
      highest[r] = fmaxf(highest[r], SHUFFLE_XOR(highest[r], 2));
      const float base = highest[r] == NEGATIVE_INFINITY ? 0.0f : highest[r];
      const float decay = power_of_two((top[r] - base) * kLog2E);
      top[r] = highest[r];
      total[r] *= decay;
      UNROLL for (int e = 2 * r; e < 2 * r + 2; ++e) {
        UNROLL for (int n = 0; n < kValueSteps * 2; ++n) result[n][e] *= decay;
        UNROLL for (int n = 0; n < KEYS / 8; ++n) {
          // Subtracting first keeps a mask of float32's lowest value finite.
          score[n][e] = power_of_two((score[n][e] - base) * kLog2E);
          total[r] += score[n][e];
        }
      }
    }

    UNROLL for (int s = 0; s < KEYS / 16; ++s) {
      const float(&left)[4] = score[2 * s], (&right)[4] = score[2 * s + 1];
      const u32 weights[4] = {pack(left[0], left[1]), pack(left[2], left[3]),
                              pack(right[0], right[1]), pack(right[2], right[3])};
      UNROLL for (int n = 0; n < kValueSteps; ++n) {
        u32 b[4];
        load_matrices_transposed(
            b, v_tile + (s * 16 + lane % 16) * kValuePitch + n * 32 + lane / 16 * 16);
        multiply_add(result[2 * n], weights, b[0], b[1]);
        multiply_add(result[2 * n + 1], weights, b[2], b[3]);
      }
    }
  }

  UNROLL for (int r = 0; r < 2; ++r) {
    total[r] += SHUFFLE_XOR(total[r], 1);
    total[r] += SHUFFLE_XOR(total[r], 2);
    const float factor = total[r] == 0 && (GUARD || args.keys == 0) ? 0.0f : 1.0f / total[r];
    if (row + r * 8 >= args.queries) continue;
    char* out = start(args.out, head) + (row + r * 8) * args.out.row + lane % 4 * 4;
    UNROLL for (int n = 0; n < VALUE_DEPTH / 8; ++n) {
      *(u32*)(out + n * 16) = pack(result[n][2 * r] * factor, result[n][2 * r + 1] * factor);
    }
  }
}
