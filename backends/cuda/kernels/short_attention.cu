// Attention where there is too little work to fill a GPU, for 16-bit types on capability 8.0 and
// later. It follows attention.cuh.
//
// A block takes 16 queries of one head, and each of its WARPS a share of the keys, KEYS at a time.
// Operands go from memory straight to registers, 16 bytes to a load: the order along the depth does
// not matter, and the values' columns are put back in order as the warps' results are merged.

constexpr int kQuarters = (DEPTH + 31) / 32, kPanels = (VALUE_DEPTH + 63) / 64;
constexpr int kPitch = kPanels * 64 + 4;

struct alignas(16) Words {
  u32 at[4];
};

FUNCTION Words load_if(bool valid, const char* from) {
  Words words = {};
  if (valid) words = *(const Words*)from;
  return words;
}

KERNEL(WARPS * 32) run(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(16) float parts[];  // [warp][query][columns, top, total]
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, quad = lane / 4, place = lane % 4;
  const Item item(args, blockIdx.x);
  Softmax softmax{args, item, item.first + quad};
  const char* queries = item.start(args.q) + place * 16;
  const char* keys = item.start(args.k, args.group) + place * 16;
  const char* values = item.start(args.v, args.group) + quad * 16;
  RELEASE_NEXT();
  AWAIT_INPUTS();

  Words q[kQuarters][2];
  UNROLL for (int i = 0; i < kQuarters * 2; ++i) {
    const int row = softmax.row + i % 2 * 8;
    q[i / 2][i % 2] = load_if(row < args.queries && i / 2 * 32 + place * 8 < DEPTH,
                              queries + row * args.q.row + i / 2 * 64);
  }
  float result[kPanels * 32] = {};
  for (int key = warp * KEYS; key < item.end; key += WARPS * KEYS) {
    Words k[KEYS / 8][kQuarters], v[KEYS / 4][kPanels];
    UNROLL for (int i = 0; i < KEYS / 8 * kQuarters; ++i) {
      const int row = key + i / kQuarters * 8 + quad, part = i % kQuarters;
      k[i / kQuarters][part] = load_if(row < item.end && part * 32 + place * 8 < DEPTH,
                                       keys + row * args.k.row + part * 64);
    }
    softmax.fetch_mask(key);
    UNROLL for (int i = 0; i < KEYS / 4 * kPanels; ++i) {
      const int row = softmax.column(key, i / kPanels / 2, i / kPanels), panel = i % kPanels;
      v[i / kPanels][panel] = load_if(row < item.end && panel * 64 + quad * 8 < VALUE_DEPTH,
                                      values + row * args.v.row + panel * 128);
    }

    float score[KEYS / 2] = {};
    UNROLL for (int s = 0; s < kQuarters * 2; ++s) {
      const int w = s % 2 * 2;
      const Words(&rows)[2] = q[s / 2];
      const u32 left[4] = {rows[0].at[w], rows[1].at[w], rows[0].at[w + 1], rows[1].at[w + 1]};
      UNROLL for (int n = 0; n < KEYS / 8; ++n) {
        multiply_add(score + 4 * n, left, k[n][s / 2].at[w], k[n][s / 2].at[w + 1]);
      }
    }
    softmax.weigh(score, key);
    softmax.rescale(result);
    u32 weights[KEYS / 16][4];
    narrow(weights, score);
    // Product n of a panel takes the n-th of each lane's 8 columns.
    UNROLL for (int s = 0; s < KEYS / 16; ++s) {
      UNROLL for (int n = 0; n < kPanels * 8; ++n) {
        auto pair = [&](int i) {
          return __byte_perm(v[i][n / 8].at[n % 8 / 2], v[i + 1][n / 8].at[n % 8 / 2],
                             n % 2 == 0 ? 0x5410 : 0x7632);
        };
        multiply_add(result + 4 * n, weights[s], pair(4 * s), pair(4 * s + 2));
      }
    }
  }

  UNROLL for (int r = 0; r < 2; ++r) {
    float* line = parts + (warp * 16 + quad + r * 8) * kPitch;
    float total = softmax.total[r];
    total += SHUFFLE_XOR(total, 1);
    total += SHUFFLE_XOR(total, 2);
    if (place == 0) *(float2*)(line + kPanels * 64) = {softmax.top[r], total};
    UNROLL for (int i = 0; i < kPanels * 4; ++i) {
      const int panel = i / 4, e = i / 2 % 2, n = i % 2 * 4;
      const float* from = result + 4 * (panel * 8 + n) + 2 * r + e;
      *(float4*)(line + panel * 64 + place * 16 + e * 8 + n) = {from[0], from[4], from[8],
                                                                from[12]};
    }
  }
  BARRIER();

  const float rate = SCALE_FIRST ? kLog2E : args.scale * kLog2E;
  for (int i = threadIdx.x; i < 16 * VALUE_DEPTH / 4; i += WARPS * 32) {
    const int row = i / (VALUE_DEPTH / 4), column = i % (VALUE_DEPTH / 4) * 4;
    float2 states[WARPS];
    float top = NEGATIVE_INFINITY, total = 0;
    UNROLL for (int w = 0; w < WARPS; ++w) {
      states[w] = *(const float2*)(parts + (w * 16 + row) * kPitch + kPanels * 64);
      top = fmaxf(top, states[w].x);
    }
    const float base = top == NEGATIVE_INFINITY ? 0.0f : top;
    float4 sum = {};
    UNROLL for (int w = 0; w < WARPS; ++w) {
      const float share = power_of_two((states[w].x - base) * rate);
      const float4 some = *(const float4*)(parts + (w * 16 + row) * kPitch + column);
      total = fmaf(share, states[w].y, total);
      sum = {fmaf(share, some.x, sum.x), fmaf(share, some.y, sum.y), fmaf(share, some.z, sum.z),
             fmaf(share, some.w, sum.w)};
    }
    const float factor = total == 0 && (GUARD || args.keys == 0) ? 0.0f : 1.0f / total;
    if (item.first + row < args.queries) {
      *(uint2*)(item.start(args.out) + (item.first + row) * args.out.row + column * 2) = {
          pack(sum.x * factor, sum.y * factor), pack(sum.z * factor, sum.w * factor)};
    }
  }
}
