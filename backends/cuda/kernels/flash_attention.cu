// Attention in one pass over the keys, for capability 8.0 and later. It follows attention.cuh.
//
// A block takes ROWS queries of one head, and a warp 16 of them, whose scores and result stay in
// registers. Keys and values come in tiles of KEYS, through two buffers filled by cp.async: one
// barrier a tile says both that this tile has arrived and that every warp has left the last, whose
// buffer is then refilled. Rows in shared memory are padded by 16 bytes, so ldmatrix meets no bank
// conflict.

constexpr int kThreads = ROWS * 2;
constexpr int kPitch = kSteps * 32 + 16;
constexpr int kValueRowSteps = (VALUE_DEPTH * ELEMENT_BYTES + 31) / 32;
constexpr int kValuePitch = kValueRowSteps * 32 + 16;
constexpr int kBuffer = KEYS * (kPitch + kValuePitch);

// Copies `rows` rows from `first` on. What lies past the operand's end or its depth becomes zero.
template <int rows, int steps, int depth>
FUNCTION void fetch(u32 to, const char* from, i64 stride, int first, int end) {
  constexpr int kChunks = steps * 2;
  UNROLL for (int pass = 0; pass < (rows * kChunks + kThreads - 1) / kThreads; ++pass) {
    const int at = pass * kThreads + threadIdx.x, row = at / kChunks, chunk = at % kChunks;
    const bool valid = first + row < end && chunk * 16 < depth * ELEMENT_BYTES;
    if (rows * kChunks % kThreads == 0 || row < rows) {
      copy_async(to + row * (steps * 32 + 16) + chunk * 16,
                 valid ? from + (first + row) * stride + chunk * 16 : from, valid);
    }
  }
}

KERNEL(kThreads) run(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(16) char shared[];
  const u32 q_tile = shared_address(shared), buffers = q_tile + ROWS * kPitch;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const Item item(args, blockIdx.x);
  Softmax softmax{args, item, item.first + warp * 16 + lane / 4};
  const char* k = item.start(args.k, args.group);
  const char* v = item.start(args.v, args.group);
  auto fetch_tile = [&](int key, int buffer) {
    const u32 to = buffers + buffer * kBuffer;
    fetch<KEYS, kSteps, DEPTH>(to, k, args.k.row, key, item.end);
    fetch<KEYS, kValueRowSteps, VALUE_DEPTH>(to + KEYS * kPitch, v, args.v.row, key, item.end);
    commit_copies();
  };

  RELEASE_NEXT();
  AWAIT_INPUTS();
  if (item.end > 0) {
    fetch<ROWS, kSteps, DEPTH>(q_tile, item.start(args.q), args.q.row, item.first, args.queries);
    fetch_tile(0, 0);
  }

  u32 q[kSteps][4];
  float result[kValueSteps * 8] = {};
  for (int key = 0, buffer = 0; key < item.end; key += KEYS, buffer ^= 1) {
    softmax.fetch_mask(key);
    await_copies<0>();
    __syncthreads();
    if (key + KEYS < item.end) fetch_tile(key + KEYS, buffer ^ 1);
    if (key == 0) {
      UNROLL for (int s = 0; s < kSteps; ++s) {
        load_matrices(q[s], q_tile + (warp * 16 + lane % 16) * kPitch + s * 32 + lane / 16 * 16);
        UNROLL for (int i = 0; i < 4; ++i) q[s][i] = rounded(q[s][i]);
      }
    }

    const u32 k_tile = buffers + buffer * kBuffer, v_tile = k_tile + KEYS * kPitch;
    float score[KEYS / 2] = {};
    UNROLL for (int s = 0; s < kSteps; ++s) {
      UNROLL for (int n = 0; n < KEYS / 16; ++n) {
        u32 b[4];
        load_matrices(
            b, k_tile + (n * 16 + lane / 16 * 8 + lane % 8) * kPitch + s * 32 + lane / 8 % 2 * 16);
        multiply_add(score + 8 * n, q[s], rounded(b[0]), rounded(b[1]));
        multiply_add(score + 8 * n + 4, q[s], rounded(b[2]), rounded(b[3]));
      }
    }
    softmax.weigh(score, key);
    softmax.rescale(result);
#if ELEMENT_BYTES == 4
    // A thread's scores are of keys 2t and 2t + 1, which stand in for the product's t and t + 4.
    UNROLL for (int s = 0; s < KEYS / 8; ++s) {
      u32 weights[4];
      UNROLL for (int i = 0; i < 4; ++i) weights[i] =
          rounded(BITS_OF(score[4 * s + i % 2 * 2 + i / 2]));
      const u32* values =
          (const u32*)(shared + (v_tile - q_tile) + (s * 8 + lane % 4 * 2) * kValuePitch) +
          lane / 4;
      UNROLL for (int n = 0; n < VALUE_DEPTH / 8; ++n) {
        multiply_add(result + 4 * n, weights, rounded(values[n * 8]),
                     rounded(values[n * 8 + kValuePitch / 4]));
      }
    }
#else
    u32 weights[KEYS / 16][4];
    narrow(weights, score);
    UNROLL for (int s = 0; s < KEYS / 16; ++s) {
      UNROLL for (int n = 0; n < kValueSteps; ++n) {
        u32 b[4];
        load_matrices_transposed(
            b, v_tile + (s * 16 + lane % 16) * kValuePitch + n * 32 + lane / 16 * 16);
        multiply_add(result + 8 * n, weights[s], b[0], b[1]);
        multiply_add(result + 8 * n + 4, weights[s], b[2], b[3]);
      }
    }
#endif
  }
  softmax.store(result);
}
