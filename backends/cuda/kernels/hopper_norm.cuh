// A norm between two runs of kernels/hopper_product.cu, with no pass of its own.
//
// The first product (MEASURES) also stores each row's sum and sum of squares, for every 32 columns.
// The second (NORMALIZES) runs on the rows as they are, with the norm's scale in its weights, and
// corrects its sums afterwards:
//
//     result = (sum - mean * total) / deviation * restore + shift
//
// `total` is a column's sum of weights, which are centred, so it is only their rounding. `shift` is
// the norm's shift times the weights. `restore` undoes a scaling that keeps the weights in range.
// They lie at TABLE, past the weights.
//
// Defined by the caller: DEPTH, CENTERED, EPSILON, TABLE; and where the norm's own result is wanted
// too, STORES_NORM and the epilogue `normalized`.

constexpr int kMomentGroups = (DEPTH + 31) / 32;

// The four lanes of a row each bring 8 values, or nothing where `present` is false.
FUNCTION void store_moments(float2* moments, const float (&values)[8], bool present, int row,
                            int column, int lane) {
  float sum = 0, squares = 0;
  UNROLL for (int l = 0; l < 8; l += 2) {
    const u32 pair =
        present ? pack(values[l], values[l + 1]) : 0;  // As the next product sees them.
    const float low = DECODE(pair), high = DECODE(pair >> 16);
    sum += low + high;
    squares = fmaf(low, low, fmaf(high, high, squares));
  }
  float own = lane % 2 == 0 ? sum : squares;
  own += SHUFFLE_XOR(lane % 2 == 0 ? squares : sum, 1);
  own += SHUFFLE_XOR(own, 2);
  const float other = SHUFFLE_XOR(own, 1);
  if (present && lane % 4 == 0) moments[(i64)row * kMomentGroups + column / 32] = {own, other};
}

// One row's, gathered by the four lanes that hold its sums.
struct Moments {
  float sum, squares, mean, scale;

  FUNCTION void fetch(const float2* moments, int row, int lane) {
    sum = squares = 0;
    UNROLL for (int group = 0; group < kMomentGroups; group += 4) {
      if (group + 3 >= kMomentGroups && group + lane % 4 >= kMomentGroups) break;
      const float2 some = moments[(i64)row * kMomentGroups + group + lane % 4];
      sum += some.x, squares += some.y;
    }
  }

  FUNCTION void conclude() {
    UNROLL for (int mask = 1; mask < 4; mask *= 2) {
      if (CENTERED) sum += SHUFFLE_XOR(sum, mask);
      squares += SHUFFLE_XOR(squares, mask);
    }
    mean = CENTERED ? sum * (1.0f / DEPTH) : 0.0f;
    // The floor is the spread of neighbouring float16 values, and above any rounding here.
    const float variance =
        max_f32(fmaf(-mean, mean, squares * (1.0f / DEPTH)), mean * mean * 0x1p-20f);
    scale = rsqrtf(variance + EPSILON);
  }
};

struct alignas(16) Octet {
  u32 words[4];

  FUNCTION u32 bits(int l) const { return words[l / 2] >> l % 2 * 16; }
  FUNCTION float operator[](int l) const { return DECODE(bits(l)); }
};

// For 8 columns.
struct Corrections {
  Octet totals, shifts;

  FUNCTION void fetch(const char* __restrict__ weights, int column) {
    const Octet* __restrict__ table = (const Octet*)(weights + TABLE + 16) + column / 8 * 2;
    if (CENTERED) totals = table[0];
    shifts = table[1];
  }

  FUNCTION void apply(float (&values)[8], const Moments& row, float restore) const {
    const float scale = row.scale * restore;
    UNROLL for (int l = 0; l < 8; ++l) {
      if (CENTERED) values[l] = fmaf(-row.mean, from_bfloat16(totals.bits(l)), values[l]);
      values[l] = fmaf(values[l], scale, shifts[l]);
    }
  }
};
