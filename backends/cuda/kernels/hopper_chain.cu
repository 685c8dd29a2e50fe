// Two products in a row on Hopper, with the first one's result kept in registers:
//
//     hidden[rows, COLUMNS] = first(left[rows, depth] weights)
//     result[rows, RESULT_COLUMNS] = second(hidden more_weights)
//
// Tiling. A block takes every gridDim-th tile of rows, 64 for each of its GROUPS warpgroups. The
// hidden columns come BAND at a time: a band's sums go through the first epilogue and become the
// left operand of its share of the second product, whose sums last for the whole tile. Weights are
// packed as for hopper_product.cu, the second's depth in the order of the first's packed columns.
//
// Synchronization. One thread fills two rings, each stage with a `full` and an `empty` barrier: the
// left operand's steps, which stay for all of a tile's bands, and the weights of both products, in
// the order of their use. The first weights are asked for before the wait for the kernel ahead.
//
// Defined by the caller: the names above, LEFT_STAGES, WEIGHT_STAGES, multiply_first(),
// multiply_second(), and the epilogues `first` and `second`, the latter fetched AHEAD chunks early.

constexpr int kTileRows = GROUPS * 64;
constexpr int kWorkers = GROUPS * 128;
constexpr int kBands = (COLUMNS + BAND - 1) / BAND;
constexpr int kBandSteps = BAND / 64;
constexpr int kHiddenColumns = (COLUMNS + 31) / 32 * 32;
constexpr int kResultColumns = (RESULT_COLUMNS + 31) / 32 * 32;
constexpr int kLeftBytes = kTileRows * 128;
constexpr int kWeightBytes = (BAND > kResultColumns ? BAND : kResultColumns) * 128;
constexpr int kBandChunks = BAND / 16, kResultChunks = kResultColumns / 16;
constexpr int kAhead = AHEAD < kResultChunks ? AHEAD : kResultChunks;

template <int stages, int bytes>
struct Ring {
  u32 base, barriers;
  int stage = 0;
  u32 phase = 0;

  FUNCTION u32 data() const { return base + stage * bytes; }
  FUNCTION u32 full() const { return barriers + stage * 16; }
  FUNCTION u32 empty() const { return full() + 8; }
  FUNCTION void advance() {
    if (++stage == stages) stage = 0, phase ^= 1;
  }
  FUNCTION void initialize() const {
    for (int i = 0; i < stages; ++i) {
      init_barrier(barriers + i * 16, 1);
      init_barrier(barriers + i * 16 + 8, GROUPS * 4);
    }
  }
};

typedef Ring<LEFT_STAGES, kLeftBytes> LeftRing;
typedef Ring<WEIGHT_STAGES, kWeightBytes> WeightRing;

FUNCTION void copy_weights(const WeightRing& ring, const char* first_weights,
                           const char* second_weights, int band, int step) {
  const bool first = step < STEPS;
  const int bytes = first ? BAND * 128 : kResultColumns * 128;
  arrive_expecting(ring.full(), bytes);
  copy_bulk(ring.data(),
            first ? first_weights + ((i64)step * kHiddenColumns + band * BAND) * 128
                  : second_weights + (i64)(band * kBandSteps + step - STEPS) * bytes,
            bytes, ring.full());
}

FUNCTION void produce(LeftRing lefts, WeightRing weights, const TensorMap& left,
                      const char* first_weights, const char* second_weights, Sizes sizes) {
  constexpr int kPerBand = STEPS + kBandSteps;
  int early = min(kBands * kPerBand, WEIGHT_STAGES);
  WeightRing ahead = weights;
  for (int i = 0; i < early; ++i, ahead.advance()) {
    copy_weights(ahead, first_weights, second_weights, i / kPerBand, i % kPerBand);
  }
  prefetch_map(left);
  AWAIT_INPUTS();
  for (int row = blockIdx.x * kTileRows; row < sizes.rows; row += gridDim.x * kTileRows) {
    const LeftRows rows(row, 0, sizes);
    _Pragma("unroll 1") for (int band = 0; band < kBands; ++band) {
      _Pragma("unroll 1") for (int step = 0; step < kPerBand; ++step, weights.advance()) {
        if (band == 0 && step < STEPS) {
          await(lefts.empty(), lefts.phase ^ 1);
          arrive_expecting(lefts.full(), kLeftBytes);
          rows.copy(lefts.data(), left, step, lefts.full());
          lefts.advance();
        }
        if (early > 0) {
          --early;
        } else {
          await(weights.empty(), weights.phase ^ 1);
          copy_weights(weights, first_weights, second_weights, band, step);
        }
      }
    }
  }
}

// A thread's 8 neighbouring columns of one of its two rows.
template <int count>
FUNCTION void take_chunk(float (&values)[8], const float (&sums)[count], int chunk) {
  UNROLL for (int l = 0; l < 8; ++l) {
    values[l] = sums[chunk / 2 * 16 + l / 2 * 4 + chunk % 2 * 2 + l % 2];
  }
}

FUNCTION void consume(LeftRing lefts, WeightRing weights, int rows, PARAMETERS) {
  const int lane = threadIdx.x % 32;
  const int warp = __shfl_sync(0xffffffffu, threadIdx.x / 32, 0);
  const int own_row = warp * 16 + lane / 4, own_column = lane % 4 * 8;
  auto leave = [&](u32 empty) {
    if (lane == 0) arrive(empty);
  };
  first::Fetched fetched[kBandChunks];
  auto fetch_first = [&](int tile_row, int band, int chunk) {
    first::fetch(fetched[chunk], min(tile_row + own_row + chunk % 2 * 8, rows - 1),
                 min(band * BAND + chunk / 2 * 32 + own_column, COLUMNS - 8), ARGUMENTS);
  };
  AWAIT_INPUTS();
  UNROLL for (int chunk = 0; chunk < kBandChunks; ++chunk) {
    fetch_first(blockIdx.x * kTileRows, 0, chunk);
  }
  for (int tile_row = blockIdx.x * kTileRows; tile_row < rows; tile_row += gridDim.x * kTileRows) {
    const int first_row = tile_row + own_row;
    const LeftRing start = lefts;
    second::Fetched more[kAhead];
    auto fetch_second = [&](int chunk) {
      second::fetch(more[chunk % kAhead], min(first_row + chunk % 2 * 8, rows - 1),
                    min(chunk / 2 * 32 + own_column, RESULT_COLUMNS - 8), ARGUMENTS);
    };
    UNROLL for (int chunk = 0; chunk < kAhead; ++chunk) fetch_second(chunk);

    float results[kResultColumns / 2];
    _Pragma("unroll 1") for (int band = 0; band < kBands; ++band) {
      const bool last = band == kBands - 1;
      float sums[BAND / 2];
      u32 last_left = 0, last_weights = 0;
      lefts = start;
      _Pragma("unroll 1") for (int step = 0; step < STEPS; ++step) {
        if (band == 0) await(lefts.full(), lefts.phase);
        await(weights.full(), weights.phase);
        const u64 left = describe_rows(lefts.data() + warp / 4 * 64 * 128);
        const u64 right = describe_rows(weights.data());
        begin_products();
        UNROLL for (int k = 0; k < 4; ++k) {
          multiply_first(sums, left + k * 2, right + k * 2, k > 0 || step > 0);
        }
        commit_products();
        await_products<1>();
        if (step > 0) leave(last_weights);
        if (step > 0 && last) leave(last_left);
        last_left = lefts.empty(), last_weights = weights.empty();
        lefts.advance(), weights.advance();
      }
      await_products<0>();
      pin(sums);
      leave(last_weights);
      if (last) leave(last_left);

      u32 hidden[BAND / 16][4];
      UNROLL for (int chunk = 0; chunk < kBandChunks; ++chunk) {
        const int row = first_row + chunk % 2 * 8;
        const int column = band * BAND + chunk / 2 * 32 + own_column;
        float values[8];
        take_chunk(values, sums, chunk);
        if (row < rows && (COLUMNS % BAND == 0 || column < COLUMNS)) {
          first::finish(values, fetched[chunk], row, column, ARGUMENTS);
        } else {
          UNROLL for (int l = 0; l < 8; ++l) values[l] = 0.0f;
        }
        UNROLL for (int l = 0; l < 8; l += 2) {
          hidden[chunk / 2 * 2 + l / 4][l / 2 % 2 * 2 + chunk % 2] = pack(values[l], values[l + 1]);
        }
      }
      UNROLL for (int chunk = 0; chunk < kBandChunks; ++chunk) {
        fetch_first(last ? tile_row + gridDim.x * kTileRows : tile_row, last ? 0 : band + 1, chunk);
      }

      u32 empties[kBandSteps];
      u64 rights[kBandSteps];
      UNROLL for (int step = 0; step < kBandSteps; ++step, weights.advance()) {
        await(weights.full(), weights.phase);
        empties[step] = weights.empty(), rights[step] = describe_rows(weights.data());
      }
      UNROLL for (int k = 0; k < BAND / 16; ++k) pin(hidden[k]);
      begin_products();
      UNROLL for (int k = 0; k < BAND / 16; ++k) {
        multiply_second(results, hidden[k], rights[k / 4] + k % 4 * 2, k > 0 || band > 0);
      }
      commit_products();
      await_products<0>();
      pin(results);
      UNROLL for (int k = 0; k < BAND / 16; ++k) pin(hidden[k]);
      UNROLL for (int step = 0; step < kBandSteps; ++step) leave(empties[step]);
    }

    UNROLL for (int chunk = 0; chunk < kResultChunks; ++chunk) {
      const int row = first_row + chunk % 2 * 8, column = chunk / 2 * 32 + own_column;
      float values[8];
      take_chunk(values, results, chunk);
      if (row < rows && (RESULT_COLUMNS % 32 == 0 || column < RESULT_COLUMNS)) {
        second::finish(values, more[chunk % kAhead], row, column, ARGUMENTS);
      }
      if (chunk + kAhead < kResultChunks) fetch_second(chunk + kAhead);
    }
  }
}

extern "C" __global__ void __launch_bounds__(GROUPS == 1 ? 160 : kWorkers + 128,
                                             GROUPS == 1 ? 2 : 1)
    run(const __grid_constant__ TensorMap left, const char* first_weights,
        const char* second_weights, Sizes sizes, PARAMETERS) {
  extern __shared__ __align__(1024) char shared[];
  const u32 base = shared_address(shared);
  const u32 barriers = base + LEFT_STAGES * kLeftBytes + WEIGHT_STAGES * kWeightBytes;
  const LeftRing lefts{base, barriers};
  const WeightRing weights{base + LEFT_STAGES * kLeftBytes, barriers + LEFT_STAGES * 16};
  if (threadIdx.x == kWorkers) {
    lefts.initialize();
    weights.initialize();
    publish_barriers();
  }
  RELEASE_NEXT();
  __syncthreads();
  if (threadIdx.x >= kWorkers) {
    if (GROUPS > 1) yield_registers<GROUPS == 2 ? 40 : 32>();
    if (threadIdx.x == kWorkers)
      produce(lefts, weights, left, first_weights, second_weights, sizes);
  } else {
    if (GROUPS > 1) claim_registers<GROUPS == 2 ? 232 : 160>();
    consume(lefts, weights, sizes.rows, ARGUMENTS);
  }
}
