// Attention in strict float32, with no tensor cores, in one pass over the keys.
//
// A block takes ROWS queries of one head, and a warp SLABS of 16. Scores and results keep the
// tensor cores' layout, so a thread has 2 * SLABS rows, and each value that it reads from shared
// memory serves them all. A row's weights are spread over a quad, which passes them by shuffles.
// attention_tiles.cuh brings the keys and values.

KERNEL(kThreads) run(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(16) char shared[];
  const int lane = threadIdx.x % 32, place = lane % 4;
  const int row = threadIdx.x / 32 * 16 * SLABS + lane / 4;
  const Item item(args, blockIdx.x);
  Softmax softmax[2] = {{args, item, item.first + row}, {args, item, item.first + row + 16}};
  RELEASE_NEXT();
  AWAIT_INPUTS();
  start_tiles(args, item, shared_address(shared));

  float result[SLABS][kValueSteps * 8] = {};
  for (int key = 0; key < item.end; key += KEYS) {
    UNROLL for (int s = 0; s < SLABS; ++s) softmax[s].fetch_mask(key);
    const char* keys = shared + await_tile(args, item, shared_address(shared), key);
    const char* values = keys + KEYS * kPitch;

    float score[SLABS][KEYS / 2] = {};
    _Pragma("unroll 2") for (int at = 0; at < DEPTH * 4; at += 16) {
      float4 q[2 * SLABS];
      UNROLL for (int r = 0; r < 2 * SLABS; ++r) q[r] =
          *(const float4*)(shared + (row + r * 8) * kPitch + at);
      UNROLL for (int c = 0; c < KEYS / 4; ++c) {
        const float4 k = *(const float4*)(keys + (c / 2 * 8 + place * 2 + c % 2) * kPitch + at);
        UNROLL for (int r = 0; r < 2 * SLABS; ++r) {
          float& sum = score[r / 2][c / 2 * 4 + r % 2 * 2 + c % 2];
          sum = fmaf(q[r].w, k.w, fmaf(q[r].z, k.z, fmaf(q[r].y, k.y, fmaf(q[r].x, k.x, sum))));
        }
      }
    }
    UNROLL for (int s = 0; s < SLABS; ++s) {
      softmax[s].weigh(score[s], key);
      softmax[s].rescale(result[s]);
    }

    _Pragma("unroll 1") for (int owner = 0; owner < 4; ++owner) {
      UNROLL for (int c = 0; c < KEYS / 4; ++c) {
        float weight[2 * SLABS];
        UNROLL for (int r = 0; r < 2 * SLABS; ++r) {
          weight[r] =
              __shfl_sync(0xffffffffu, score[r / 2][c / 2 * 4 + r % 2 * 2 + c % 2], owner, 4);
        }
        const float2* line =
            (const float2*)(values + (c / 2 * 8 + owner * 2 + c % 2) * kValuePitch);
        UNROLL for (int n = 0; n < VALUE_DEPTH / 8; ++n) {
          const float2 v = line[n * 4 + place];
          UNROLL for (int r = 0; r < 2 * SLABS; ++r) {
            float* sums = &result[r / 2][4 * n + r % 2 * 2];
            sums[0] = fmaf(weight[r], v.x, sums[0]), sums[1] = fmaf(weight[r], v.y, sums[1]);
          }
        }
      }
    }
  }
  UNROLL for (int s = 0; s < SLABS; ++s) softmax[s].store(result[s]);
}
