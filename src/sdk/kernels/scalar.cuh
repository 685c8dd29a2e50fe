// The scalar functions of generated kernels, in the C that CUDA and OpenCL share. It follows a
// dialect's prelude.

#undef min
#undef max
#define min(a, b) ((a) < (b) ? (a) : (b))
#define max(a, b) ((a) > (b) ? (a) : (b))
#define floor_div(a, b) ((b) == 0 ? 0 : (a) / (b) - ((a) % (b) != 0 && ((a) < 0) != ((b) < 0)))

FUNCTION float from_bfloat16(u16 bits) { return FLOAT_BITS((u32)bits << 16); }

FUNCTION u16 to_bfloat16(float value) {
  u32 bits = BITS_OF(value);
  return value != value ? 0x7fc0 : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

// The small floats. The parameters after the first are those of Minifloat in base/storage_types.h.
FUNCTION float from_minifloat(u32 byte, u32 mantissa, u32 bias, u32 sign, u32 largest, u32 overflow,
                              u32 not_a_number) {
  u32 code = byte & (sign - 1);
  u32 bits = (code + ((127 - bias) << mantissa)) << (23 - mantissa);
  if (code >> mantissa == 0) bits = BITS_OF(code * FLOAT_BITS((128 - bias - mantissa) << 23));
  if (code > largest) bits = code == overflow && code != not_a_number ? 0x7f800000 : 0x7fc00000;
  if (overflow == sign && byte == sign) bits = 0x7fc00000;
  return FLOAT_BITS(byte & sign ? bits | 0x80000000u : bits);
}

#ifndef ENCODES_float8_e4m3fn
FUNCTION float from_e4m3(u8 byte) { return from_minifloat(byte, 3, 7, 0x80, 0x7e, 0x7f, 0x7f); }
#endif

FUNCTION u32 to_minifloat(float value, u32 mantissa, u32 bias, u32 sign, u32 largest, u32 overflow,
                          u32 not_a_number) {
  u32 bits = BITS_OF(value) & 0x7fffffff;
  u32 dropped = 23 - mantissa;
  u32 rounded = (bits + (1u << (dropped - 1)) - 1 + ((bits >> dropped) & 1)) >> dropped;
  u32 code = bits >> 23 > 127 - bias
                 ? rounded - ((127 - bias) << mantissa)
                 : (u32)rint(FLOAT_BITS(bits) * FLOAT_BITS((126 + bias + mantissa) << 23));
  if (code > largest) code = bits > 0x7f800000 ? not_a_number : overflow;
  return BITS_OF(value) >> 31 == 0 || (code == 0 && overflow == sign) ? code : code | sign;
}

FUNCTION float from_power_of_two(u32 byte) {
  return FLOAT_BITS(byte == 0 ? 0x400000u : byte == 0xff ? 0x7fc00000u : byte << 23);
}

FUNCTION u32 to_power_of_two(float value) {
  u32 bits = BITS_OF(value);
  return bits == 0 || bits >= 0x7f800000 ? 0xff : bits < 0x600000 ? 0 : (bits + 0x400000) >> 23;
}

#define SMOOTH_FUNCTIONS(T, suffix)                                                       \
  FUNCTION T exp_##suffix(T x) { return exp(x); }                                         \
  FUNCTION T div_##suffix(T a, T b) { return a / b; }                                     \
  FUNCTION T sigmoid_##suffix(T x) { return 1 / (1 + exp(-x)); }                          \
  FUNCTION T gelu_##suffix(T x) { return x / 2 * (1 + erf(x * (T)0.70710678118654752)); } \
  FUNCTION T gelu_tanh_##suffix(T x) {                                                    \
    return x / 2 * (1 + tanh((T)0.79788456080286536 * (x + (T)0.044715 * x * x * x)));    \
  }

#define EXTREMES(T, suffix)                                             \
  FUNCTION T max_##suffix(T a, T b) { return a > b || a != a ? a : b; } \
  FUNCTION T min_##suffix(T a, T b) { return a < b || a != a ? a : b; }

#define OTHER_FUNCTIONS(T, suffix)                                                        \
  FUNCTION T softplus_##suffix(T x) { return max_##suffix(x, 0) + log1p(exp(-fabs(x))); } \
  FUNCTION T mod_##suffix(T a, T b) {                                                     \
    T rest = fmod(a, b);                                                                  \
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;                          \
  }

#ifndef HAS_FAST_MATH
SMOOTH_FUNCTIONS(float, f32)
#endif
#ifndef HAS_NAN_EXTREMES
EXTREMES(float, f32)
#endif
OTHER_FUNCTIONS(float, f32)
#ifndef NO_FLOAT64
SMOOTH_FUNCTIONS(double, f64)
EXTREMES(double, f64)
OTHER_FUNCTIONS(double, f64)
#endif

// Dividing by -1 is kept apart, since the lowest integer over -1 traps on some devices.
FUNCTION i64 div_signed(i64 a, i64 b) { return b == 0 ? 0 : b == -1 ? (i64)(0 - (u64)a) : a / b; }
FUNCTION i64 fmod_signed(i64 a, i64 b) { return b == 0 || b == -1 ? 0 : a % b; }
FUNCTION i64 mod_signed(i64 a, i64 b) {
  i64 rest = fmod_signed(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

FUNCTION i64 wrap_index(i64 index, i64 size, bool guard, GLOBAL u32* fault, u32 tag) {
  if (index < 0) index += size;
  if (index >= 0 && index < size) return index;
  if (guard) *fault = tag;
  return 0;
}
