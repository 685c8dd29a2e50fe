// A norm of the left operand's rows, folded into kernels/hopper_product.cu.
//
// The product runs on the rows as they are, with the norm's scale in the weights. Meanwhile the
// warps add up each row's moments from the same tiles, and the sums are corrected afterwards:
//
//     result = (sum - mean * total) / deviation * restore + shift
//
// `total` is a column's sum of weights, which are centred, so it is only their rounding. `shift` is
// the norm's shift times the weights. `restore` undoes a scaling that keeps the weights in range.
// They lie at TABLE, past the weights.
//
// Defined by the caller: DEPTH, CENTERED, EPSILON, TABLE; and where the norm's own
// result is wanted too, STORES_NORM and the epilogue `normalized`.

struct alignas(16) Octet {
  u32 words[4];

  FUNCTION u32 bits(int l) const { return words[l / 2] >> l % 2 * 16; }
  FUNCTION float operator[](int l) const { return DECODE(bits(l)); }
};

// One row's, shared by the four lanes that hold its sums.
struct Moments {
  float sums[2] = {}, squares[2] = {};
  float mean, scale;

  // The order of a row's elements does not matter, so the swizzle is ignored.
  FUNCTION void add(u32 row, int lane) {
    UNROLL for (int half = 0; half < 2; ++half) {
      Octet x;
      asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(x.words[0]), "=r"(x.words[1]), "=r"(x.words[2]), "=r"(x.words[3])
                   : "r"(row + (lane % 8 * 16 ^ half * 64))
                   : "memory");
      UNROLL for (int l = 0; l < 8; ++l) {
        if (CENTERED) sums[half] += x[l];
        squares[half] = fmaf(x[l], x[l], squares[half]);
      }
    }
  }

  FUNCTION void conclude() {
    float sum = sums[0] + sums[1], square = squares[0] + squares[1];
    UNROLL for (int mask = 1; mask < 4; mask *= 2) {
      if (CENTERED) sum += SHUFFLE_XOR(sum, mask);
      square += SHUFFLE_XOR(square, mask);
    }
    mean = sum * (1.0f / DEPTH);
    // The floor is the spread of neighbouring float16 values, and above any rounding here.
    const float variance =
        max_f32(fmaf(-mean, mean, square * (1.0f / DEPTH)), mean * mean * 0x1p-20f);
    scale = rsqrtf(variance + EPSILON);
  }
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
