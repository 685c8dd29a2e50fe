// Attention in one pass over the keys, for capability 8.0 and later.
//
// A block takes ROWS queries of one head, and a warp 16 of them, whose scores and result stay in
// registers. attention_tiles.cuh brings the keys and values.

KERNEL(kThreads) run(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(16) char shared[];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const Item item(args, blockIdx.x);
  Softmax softmax{args, item, item.first + warp * 16 + lane / 4};
  const u32 q_tile = shared_address(shared);
  RELEASE_NEXT();
  AWAIT_INPUTS();
  start_tiles(args, item, q_tile);

  u32 q[kSteps][4];
  float result[kValueSteps * 8] = {};
  for (int key = 0; key < item.end; key += KEYS) {
    softmax.fetch_mask(key);
    const u32 k_tile = q_tile + await_tile(args, item, q_tile, key),
              v_tile = k_tile + KEYS * kPitch;
    if (key == 0) {
      UNROLL for (int s = 0; s < kSteps; ++s) {
        load_matrices(q[s], q_tile + (warp * 16 + lane % 16) * kPitch + s * 32 + lane / 16 * 16);
        UNROLL for (int i = 0; i < 4; ++i) q[s][i] = rounded(q[s][i]);
      }
    }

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
