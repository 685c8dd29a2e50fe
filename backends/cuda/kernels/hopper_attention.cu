// Attention on Hopper's tensor cores. It follows hopper.cuh and attention.cuh.
//
// Tiling. A block takes every gridDim-th item, and each of its warpgroups 64 of an item's queries.
// Keys and values come in tiles of KEYS. A warpgroup starts one tile's scores and the last tile's
// weighted values together, and takes the softmax of the first while the second runs. In shared
// memory a tile is one panel for each 64 of the head size, under the 128-byte swizzle.
//
// Synchronization. One thread fills three rings, for queries, keys and values, and so runs an item
// ahead. Each stage has a barrier that counts its bytes and one that counts the warps that left it.
//
// Defined by the caller: STAGES, ONE_TILE, score_product() and value_product().

constexpr int kGroups = ROWS / 64;
constexpr int kWorkers = kGroups * 128;

template <int rows, int depth, int stages>
struct Ring {
  static constexpr int kPanel = rows * 128, kPanels = (depth + 63) / 64;
  static constexpr int kBytes = stages * kPanels * kPanel, kBarrierBytes = stages * 16;
  u32 data, barriers;
  int stage = 0;
  u32 phase = 0;

  FUNCTION u32 tile() const { return data + stage * kPanels * kPanel; }
  FUNCTION u32 full() const { return barriers + stage * 16; }
  FUNCTION u32 empty() const { return full() + 8; }
  FUNCTION void advance() {
    if (++stage == stages) stage = 0, phase ^= 1;
  }
  FUNCTION void initialize() const {
    for (int i = 0; i < stages; ++i)
      init_barrier(barriers + i * 16, 1), init_barrier(barriers + i * 16 + 8, kGroups * 4);
  }
  FUNCTION void fill(const TensorMap& map, int row, int head, int batch) {
    await(empty(), phase ^ 1);
    arrive_expecting(full(), kPanels * kPanel);
    UNROLL for (int p = 0; p < kPanels; ++p)
        copy_tile(tile() + p * kPanel, map, p * 64, row, head, batch, full());
    advance();
  }
  FUNCTION void enter() const { await(full(), phase); }
  FUNCTION void leave() {
    if (threadIdx.x % 32 == 0) arrive(empty());
    advance();
  }
};

struct Rings {
  Ring<ROWS, DEPTH, 2> q;
  Ring<KEYS, DEPTH, STAGES> k;
  Ring<KEYS, VALUE_DEPTH, STAGES> v;

  FUNCTION Rings(u32 base) {
    q.data = base, k.data = q.data + q.kBytes, v.data = k.data + k.kBytes;
    q.barriers = v.data + v.kBytes, k.barriers = q.barriers + q.kBarrierBytes,
    v.barriers = k.barriers + k.kBarrierBytes;
  }
};

struct Maps {
  TensorMap q, k, v;
};

extern "C" __global__ void __launch_bounds__(kGroups == 1 ? 160 : kWorkers + 128,
                                             kGroups == 1 ? 2 : 1)
    run(const __grid_constant__ Arguments args, const __grid_constant__ Maps maps) {
  extern __shared__ __align__(1024) char shared[];
  Rings rings(shared_address(shared));
  const int items = (args.queries + ROWS - 1) / ROWS * args.heads * args.batches;
  if (threadIdx.x == kWorkers) {
    rings.q.initialize(), rings.k.initialize(), rings.v.initialize();
    publish_barriers();
    prefetch_map(maps.q), prefetch_map(maps.k), prefetch_map(maps.v);
  }
  RELEASE_NEXT();
  __syncthreads();

  if (threadIdx.x >= kWorkers) {
    if (kGroups > 1) yield_registers<32>();
    if (threadIdx.x != kWorkers) return;
    AWAIT_INPUTS();
    for (int number = blockIdx.x; number < items; number += gridDim.x) {
      const Item item(args, number);
      rings.q.fill(maps.q, item.first, item.head, item.batch);
      for (int key = 0; key == 0 || key < item.end; key += KEYS) {
        rings.k.fill(maps.k, key, item.head / args.group, item.batch);
        rings.v.fill(maps.v, key, item.head / args.group, item.batch);
      }
    }
    return;
  }

  if (kGroups > 1) claim_registers<kGroups == 2 ? 232 : 160>();
  const int warp =
      __shfl_sync(0xffffffffu, threadIdx.x / 32, 0);  // So that it is known to be uniform.
  AWAIT_INPUTS();
  for (int number = blockIdx.x; number < items; number += gridDim.x) {
    const Item item(args, number);
    Softmax softmax{args, item, item.first + warp * 16 + (int)threadIdx.x % 32 / 4};
    float score[KEYS / 2], result[kValueSteps * 8];
    u32 weights[KEYS / 16][4];
    auto start_scores = [&] {
      rings.k.enter();
      const u64 q = describe_rows(rings.q.tile() + warp / 4 * 64 * 128),
                k = describe_rows(rings.k.tile());
      begin_products();
      UNROLL for (int s = 0; s < kSteps; ++s) {
        score_product(score, q + s / 4 * (ROWS * 8) + s % 4 * 2, k + s / 4 * (KEYS * 8) + s % 4 * 2,
                      s > 0);
      }
      commit_products();
    };
    auto start_values = [&](bool accumulate) {
      rings.v.enter();
      const u64 v = describe_rows(rings.v.tile(), rings.v.kPanel);
      begin_products();
      UNROLL for (int s = 0; s < KEYS / 16; ++s)
          value_product(result, weights[s], v + s * 128, s > 0 || accumulate);
      commit_products();
    };
    auto end_values = [&] {
      await_products<0>();
      pin(result);
      UNROLL for (int s = 0; s < KEYS / 16; ++s) pin(weights[s]);
      rings.v.leave();
    };

    softmax.fetch_mask(0);
    rings.q.enter();
    start_scores();
    await_products<0>();
    pin(score);
    rings.k.leave();
    softmax.weigh(score, 0);
    narrow(weights, score);
    _Pragma("unroll 1") for (int key = KEYS; !ONE_TILE && key < item.end; key += KEYS) {
      softmax.fetch_mask(key);
      start_scores();
      start_values(key > KEYS);
      await_products<1>();
      pin(score);
      rings.k.leave();
      softmax.weigh(score, key);
      end_values();
      softmax.rescale(result);
      narrow(weights, score);
    }
    rings.q.leave();
    start_values(!ONE_TILE && item.end > KEYS);
    end_values();
    softmax.store(result);
  }
}
