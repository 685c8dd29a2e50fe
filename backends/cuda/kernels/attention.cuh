// What the attention kernels share: their arguments, and a warp's running softmax over 16 queries.
//
// Scores and results are in the tensor cores' layout: element 4 * n + e of a thread's array is row
// lane / 4 + e / 2 * 8, column 8 * n + lane % 4 * 2 + e % 2.
//
// Defined by the caller: DEPTH and VALUE_DEPTH (the head sizes, multiples of 8), ROWS (queries a
// block), KEYS (keys a tile), CAUSAL, GUARD, SCALE_FIRST, and for a mask MASK_TYPE,
// MASK_VALUE(stored), MASK_HAS_ROWS and MASK_STEP; and for a quantized result ENCODE and
// FACTOR_STEP.

#define NEGATIVE_INFINITY FLOAT_BITS(0xff800000u)
constexpr float kLog2E = 1.4426950408889634f;
constexpr int kSteps = (DEPTH * ELEMENT_BYTES + 31) / 32;
constexpr int kValueSteps = (VALUE_DEPTH + 15) / 16;

struct Operand {
  char* data;
  i64 batch, head, row, column;  // Strides in bytes.
};

struct Arguments {
  Operand q, k, v, out, factors, mask;
  int batches, heads, group, queries, keys;
  float scale;
};

// ROWS queries of one head.
struct Item {
  int batch, head, first;
  int end;  // Of the keys that any of them sees.

  FUNCTION Item(const Arguments& args, int number) {
    const int tiles = (args.queries + ROWS - 1) / ROWS;
    first = number % tiles * ROWS;
    head = number / tiles % args.heads;
    batch = number / tiles / args.heads;
    end = CAUSAL ? min(args.keys, first + ROWS + args.keys - args.queries) : args.keys;
  }
  FUNCTION char* start(const Operand& x, int group = 1) const {
    return x.data + batch * x.batch + head / group * x.head;
  }
};

// Each thread of a quad gets the word at its own place from all four.
FUNCTION void swap_in_quad(u32 (&words)[4]) {
  const int place = threadIdx.x % 4;
  UNROLL for (int bit = 1; bit <= 2; ++bit) {
    UNROLL for (int j = 0; j < 4; ++j) {
      if (j & bit) continue;
      const u32 other = SHUFFLE_XOR(place & bit ? words[j] : words[j | bit], bit);
      if (place & bit) {
        words[j] = other;
      } else {
        words[j | bit] = other;
      }
    }
  }
}

struct Softmax {
  const Arguments& args;
  const Item& item;
  int row;  // This thread's are `row` and `row + 8`.
  float top[2] = {NEGATIVE_INFINITY, NEGATIVE_INFINITY};
  float total[2] = {};
  float decay[2];  // What the last tile did to the weights before it.
#ifdef MASK_TYPE
  MASK_TYPE mask[KEYS / 8][MASK_HAS_ROWS ? 4 : 2];
#endif

  FUNCTION int column(int key, int n, int e) const {
    return key + n * 8 + threadIdx.x % 4 * 2 + e % 2;
  }

  // Apart from weigh(), so that the loads can be under way while the scores are made.
  FUNCTION void fetch_mask(int key) {
#ifdef MASK_TYPE
    UNROLL for (int e = 0; e < (MASK_HAS_ROWS ? 4 : 2); ++e) {
      const char* line = item.start(args.mask);
      if (MASK_HAS_ROWS) line += min(row + e / 2 * 8, args.queries - 1) * args.mask.row;
      UNROLL for (int n = 0; n < KEYS / 8; ++n) {
        mask[n][e] = ((const MASK_TYPE*)line)[min(column(key, n, e), args.keys - 1) * MASK_STEP];
      }
    }
#endif
  }

  // Turns a tile's scores into weights, relative to the highest score so far.
  FUNCTION void weigh(float (&score)[KEYS / 2], int key) {
    const int lag = args.keys - args.queries;
    UNROLL for (int i = 0; SCALE_FIRST && i < KEYS / 2; ++i) {
      score[i] *= args.scale;
#ifdef MASK_TYPE
      score[i] += MASK_VALUE(mask[i / 4][MASK_HAS_ROWS ? i % 4 : i % 2]);
#endif
    }
    if (key + KEYS > item.end || (CAUSAL && key + KEYS - 1 > item.first + lag)) {
      UNROLL for (int i = 0; i < KEYS / 2; ++i) {
        const int at = column(key, i / 4, i);
        if (at >= item.end || (CAUSAL && at > row + i % 4 / 2 * 8 + lag))
          score[i] = NEGATIVE_INFINITY;
      }
    }
    const float rate = SCALE_FIRST ? kLog2E : args.scale * kLog2E;
    UNROLL for (int r = 0; r < 2; ++r) {
      float even = top[r], odd = top[r];
      UNROLL for (int n = 0; n < KEYS / 8; ++n) {
        even = fmaxf(even, score[4 * n + 2 * r]), odd = fmaxf(odd, score[4 * n + 2 * r + 1]);
      }
      float highest = fmaxf(even, odd);
      highest = fmaxf(highest, SHUFFLE_XOR(highest, 1));
      highest = fmaxf(highest, SHUFFLE_XOR(highest, 2));
      const float base = highest == NEGATIVE_INFINITY ? 0.0f : highest, shift = -base * rate;
      decay[r] = power_of_two((top[r] - base) * rate);
      top[r] = highest;
      float sums[2] = {total[r] * decay[r], 0};
      UNROLL for (int i = 0; i < KEYS / 4; ++i) {
        float& x = score[i / 2 * 4 + 2 * r + i % 2];
        // Subtracting first keeps a mask of float32's lowest value finite.
        x = power_of_two(SCALE_FIRST ? (x - base) * rate : fmaf(x, rate, shift));
        sums[i % 2] += x;
      }
      total[r] = sums[0] + sums[1];
    }
  }

  template <int count>
  FUNCTION void rescale(float (&result)[count]) const {
    UNROLL for (int i = 0; i < count; ++i) result[i] *= decay[i % 4 / 2];
  }

  // Divides by the weights' sum and stores. A quad swaps pairs so that each thread has 16 bytes.
  template <int count>
  FUNCTION void store(const float (&result)[count]) {
    const int place = threadIdx.x % 4;
    UNROLL for (int r = 0; r < 2; ++r) {
      total[r] += SHUFFLE_XOR(total[r], 1);
      total[r] += SHUFFLE_XOR(total[r], 2);
      const float factor = total[r] == 0 && (GUARD || args.keys == 0) ? 0.0f : 1.0f / total[r];
      char* out = item.start(args.out) + (row + r * 8) * args.out.row;
#ifdef ENCODE
      auto steps = [&](int n, int e) {
        const float* factors = (const float*)item.start(args.factors);
        return result[4 * n + 2 * r + e] * factor * __ldg(factors + column(0, n, e) * FACTOR_STEP);
      };
      UNROLL for (int n = 0; n < VALUE_DEPTH / 8; n += 8) {
        u32 words[4] = {};
        UNROLL for (int j = n; j < n + 8 && j < VALUE_DEPTH / 8; j += 2) {
          words[j % 8 / 2] = ENCODE(steps(j, 0), steps(j, 1), steps(j + 1, 0), steps(j + 1, 1));
        }
        swap_in_quad(words);
        if (row + r * 8 < args.queries && n + 2 * place < VALUE_DEPTH / 8) {
          *(uint4*)(out + n * 8 + place * 16) = make_uint4(
              __byte_perm(words[0], words[1], 0x5410), __byte_perm(words[2], words[3], 0x5410),
              __byte_perm(words[0], words[1], 0x7632), __byte_perm(words[2], words[3], 0x7632));
        }
      }
#elif ELEMENT_BYTES == 4
      UNROLL for (int n = 0; n < VALUE_DEPTH / 8; ++n) {
        if (row + r * 8 >= args.queries) continue;
        ((float2*)out)[n * 4 + place] =
            make_float2(result[4 * n + 2 * r] * factor, result[4 * n + 2 * r + 1] * factor);
      }
#else
      UNROLL for (int n = 0; n < VALUE_DEPTH / 8; n += 4) {
        u32 pairs[4] = {};
        UNROLL for (int j = 0; j < 4 && n + j < VALUE_DEPTH / 8; ++j) {
          pairs[j] =
              pack(result[4 * (n + j) + 2 * r] * factor, result[4 * (n + j) + 2 * r + 1] * factor);
        }
        swap_in_quad(pairs);
        if (row + r * 8 < args.queries && n + place < VALUE_DEPTH / 8) {
          *(uint4*)(out + (n + place) * 16) = make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
        }
      }
#endif
    }
  }
};

// Weights as the left operand of the next product, 16 keys to a step.
FUNCTION void narrow(u32 (&weights)[KEYS / 16][4], const float (&score)[KEYS / 2]) {
  UNROLL for (int i = 0; i < KEYS / 4; ++i) weights[i / 4][i % 4] =
      pack(score[2 * i], score[2 * i + 1]);
}
