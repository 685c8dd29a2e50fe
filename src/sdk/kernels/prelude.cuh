// The CUDA dialect of generated kernels. It includes nothing, so that NVRTC is quick.

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads)
#define FUNCTION __device__ __forceinline__
#define GLOBAL
#define SHARED __shared__
#define UNROLL _Pragma("unroll")
#define THREAD_ID threadIdx.x
#define BLOCK_ID blockIdx.x
#define BARRIER() __syncthreads()
#define GLOBAL_BARRIER() __syncthreads()
#define SHUFFLE_XOR(value, mask) __shfl_xor_sync(0xffffffffu, value, mask)
#define FLOAT_BITS(bits) __uint_as_float(bits)
#define DOUBLE_BITS(bits) __longlong_as_double(bits)
#define BITS_OF(value) __float_as_uint(value)
#define BITS_OF_DOUBLE(value) __double_as_longlong(value)

// An input is not restrict: that would let the compiler read it before AWAIT_INPUTS.
#define INPUT(type, name) const type* name
#define WEIGHT(type, name) const type* __restrict__ name
#define OUTPUT(type, name) type* __restrict__ name
#define BIND(type, name)

// Dependent launch: a kernel may start while the one before it still runs. It reads only weights
// until AWAIT_INPUTS, which every kernel must reach so that the order of the whole chain holds.
#if __CUDA_ARCH__ >= 900
#define RELEASE_NEXT() asm volatile("griddepcontrol.launch_dependents;")
#define AWAIT_INPUTS() asm volatile("griddepcontrol.wait;" ::: "memory")
#else
#define RELEASE_NEXT()
#define AWAIT_INPUTS()
#endif

FUNCTION float from_float16(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

FUNCTION u16 to_float16(float value) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

// The nearest codes of four numbers, saturated, with the first in the lowest byte.
#define ENCODES_int8
#define ENCODES_uint8
#define INTEGER_ENCODER(name, type)                                             \
  FUNCTION u32 name(float a, float b, float c, float d) {                       \
    u32 codes;                                                                  \
    asm("{ .reg .s32 a, b, c, d; cvt.rni.s32.f32 a, %1; cvt.rni.s32.f32 b, %2;" \
        "cvt.rni.s32.f32 c, %3; cvt.rni.s32.f32 d, %4; cvt.pack.sat." type      \
        ".s32.b32 %0, d, c, 0; cvt.pack.sat." type ".s32.b32 %0, b, a, %0; }"   \
        : "=r"(codes)                                                           \
        : "f"(a), "f"(b), "f"(c), "f"(d));                                      \
    return codes;                                                               \
  }
INTEGER_ENCODER(encode_int8, "s8")
INTEGER_ENCODER(encode_unsigned, "u8")

// ptxas would merge a maximum with zero into the conversion, in a form that Hopper rejects as an
// illegal instruction. The addition prevents that, and is free after a multiplication.
FUNCTION u32 encode_uint8(float a, float b, float c, float d) {
  return encode_unsigned(a + 0.0f, b + 0.0f, c + 0.0f, d + 0.0f);
}

#if __CUDA_ARCH__ >= 890
#define ENCODES_float8_e4m3fn
FUNCTION u32 encode_float8_e4m3fn(float a, float b, float c, float d) {
  u32 codes;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
      : "=r"(codes)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return codes;
}

FUNCTION float from_e4m3(u8 byte) {
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((u16)byte));
  return from_float16((u16)pair);
}
#endif

// One of eight bytes, and the numbers that it stands for. An integer goes by the low bits of 2^23.
FUNCTION u32 word_at(uint2 bytes, int l) { return l < 4 ? bytes.x : bytes.y; }
FUNCTION u8 byte_at(uint2 bytes, int l) { return word_at(bytes, l) >> l % 4 * 8; }
FUNCTION float uint8_at(uint2 bytes, int l) {
  return FLOAT_BITS(__byte_perm(word_at(bytes, l), 0x4b000000, 0x7650 + l % 4)) - 0x1p23f;
}
FUNCTION float int8_at(uint2 bytes, int l) {
  const u32 word = word_at(bytes, l) ^ 0x80808080;
  return FLOAT_BITS(__byte_perm(word, 0x4b000000, 0x7650 + l % 4)) - (0x1p23f + 128);
}
#if __CUDA_ARCH__ >= 890
FUNCTION float float8_e4m3fn_at(uint2 bytes, int l) {
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((u16)(word_at(bytes, l) >> l % 4 / 2 * 16)));
  return from_float16((u16)(pair >> l % 2 * 16));
}
#else
#define float8_e4m3fn_at(bytes, l) from_e4m3(byte_at(bytes, l))
#endif

// Where the result is stored in 16 bits or fewer, the hardware's approximations are below its
// rounding.
#ifdef NARROW_RESULT
#define HAS_FAST_MATH
FUNCTION float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}
FUNCTION float exp_f32(float x) { return __expf(x); }
FUNCTION float div_f32(float a, float b) {
  asm("div.full.ftz.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
FUNCTION float sigmoid_f32(float x) { return __fdividef(1.0f, 1.0f + __expf(-x)); }
// A minimax fit of atanh(erf(x / sqrt(2))), within 3e-5 of GELU.
FUNCTION float gelu_f32(float x) {
  float square = fminf(x * x, 36.0f);
  float half = 0.5f * x;
  float inner = x * fmaf(fmaf(-3.51517e-4f, square, 3.70056e-2f), square, 0.797508f);
  return fmaf(half, fast_tanh(inner), half);
}
FUNCTION float gelu_tanh_f32(float x) {
  float half = 0.5f * x;
  return fmaf(half, fast_tanh(x * fmaf(0.0356774081f, x * x, 0.797884561f)), half);
}
#endif

#if __CUDA_ARCH__ >= 800
#define HAS_NAN_EXTREMES
FUNCTION float max_f32(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
FUNCTION float min_f32(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif
