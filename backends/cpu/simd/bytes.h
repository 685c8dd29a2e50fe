// Bytes to and from floats, and the innermost tile of a product of bytes.
#pragma once

#include <limits>
#include <utility>

#include "simd/vector.h"

HWY_BEFORE_NAMESPACE();
namespace tempra::cpu::TEMPRA_ISA {

using Integers = hn::RebindToSigned<Floats>;

template <typename Byte>
void saturate(const Strided* operands, Strided to, int64_t rows, int64_t columns) {
  using Limits = std::numeric_limits<Byte>;
  for (int64_t row = 0; row < rows; ++row) {
    const float* in = operands[0].row<float>(row);
    float* out = to.row<float>(row);
    bool repeats = operands[0].column_step == 0;
    for (int64_t i = 0; i < columns; i += kLanes) {
      V x = repeats ? splat(*in) : load(in + i, columns - i);
      x = hn::IfThenZeroElse(hn::IsNaN(x), x);
      x = hn::Min(hn::Max(x, splat(Limits::min())), splat(Limits::max()));
      store(hn::ConvertTo(Floats(), hn::ConvertTo(Integers(), x)), out + i, columns - i);
    }
  }
}

template <typename Byte>
void widen_bytes(const void* from, float* to, int64_t count) {
  const auto* in = static_cast<const Byte*>(from);
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    auto bytes = hn::LoadU(hn::Rebind<Byte, Floats>(), in + i);
    store(hn::ConvertTo(Floats(), hn::PromoteTo(Integers(), bytes)), to + i);
  }
  for (; i < count; ++i) to[i] = in[i];
}

template <typename Byte>
void narrow_bytes(const float* from, void* to, int64_t count) {
  const hn::Rebind<Byte, Floats> bytes;
  auto* out = static_cast<Byte*>(to);
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    hn::StoreU(hn::DemoteTo(bytes, hn::ConvertTo(Integers(), load(from + i))), bytes, out + i);
  }
  for (; i < count; ++i) out[i] = static_cast<Byte>(from[i]);
}

template <typename Byte>
constexpr ByteFloats kByteFloats = {saturate<Byte>, widen_bytes<Byte>, narrow_bytes<Byte>};

#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
constexpr int kByteVectors = HWY_TARGET == HWY_AVX3 ? 4 : 2;
constexpr int kByteWidth = kByteVectors * kLanes;

// Highway has none of these, and with intrinsics GCC copies every sum to another register and back.
template <ByteTile::Way Way>
HWY_INLINE void add_bytes(VectorOfInts& sum, VectorOfInts a, VectorOfInts b,
                          const VectorOfInts& ones) {
  VectorOfInts spare;
  if constexpr (Way == ByteTile::quads) {
    asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
  } else if constexpr (Way == ByteTile::singles) {
    asm volatile("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0"
                 : "+v"(sum.raw), "=&v"(spare.raw)
                 : "v"(a.raw), "v"(b.raw));
  } else if constexpr (HWY_TARGET == HWY_AVX3) {
    asm volatile("vpmaddubsw %3, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
                 : "+v"(sum.raw), "=&v"(spare.raw)
                 : "v"(a.raw), "v"(b.raw), "v"(ones.raw));
  } else {
    asm volatile("vpmaddubsw %3, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
                 : "+v"(sum.raw), "=&v"(spare.raw)
                 : "v"(a.raw), "v"(b.raw), "m"(ones.raw));
  }
}

/// The low or the high byte of each 16 bits, widened to them.
template <typename Short>
HWY_INLINE VectorOfInts spread_bytes(VectorOfInts x, bool high) {
  auto shorts = hn::BitCast(hn::Repartition<Short, Floats>(), x);
  return hn::BitCast(Integers(), hn::ShiftRight<8>(high ? shorts : hn::ShiftLeft<8>(shorts)));
}

template <ByteTile::Way Way, int Rows>
void multiply_bytes(const ByteTile& given) {
  constexpr int Vectors = kByteVectors;
  constexpr bool kSpreads = Way == ByteTile::singles;
  const ByteTile tile = given;
  const VectorOfInts ones = hn::Set(Integers(), 0x10001);
  VectorOfInts sums[Rows][Vectors];
  TEMPRA_EACH_SUM sums[r][v] = hn::LoadU(Integers(), tile.starts + v * kLanes);
  for (int64_t k = 0; k < tile.depth; k += 4) {
    __builtin_prefetch(tile.prefetch + k * kByteWidth, 0, 2);
    const auto* line = reinterpret_cast<const int32_t*>(tile.panel + k * kByteWidth);
    TEMPRA_UNROLL
    for (int half = 0; half < (kSpreads ? 2 : 1); ++half) {
      VectorOfInts weights[Vectors];
      TEMPRA_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        weights[v] = hn::LoadU(Integers(), line + v * kLanes);
        if (kSpreads) weights[v] = spread_bytes<int16_t>(weights[v], half == 1);
      }
      TEMPRA_UNROLL
      for (int r = 0; r < Rows; ++r) {
        int32_t terms = 0;
        std::memcpy(&terms, tile.rows + r * tile.depth + k, sizeof terms);
        VectorOfInts left = hn::Set(Integers(), terms);
        if (kSpreads) left = spread_bytes<uint16_t>(left, half == 1);
        TEMPRA_UNROLL
        for (int v = 0; v < Vectors; ++v) add_bytes<Way>(sums[r][v], left, weights[v], ones);
      }
      asm volatile("" ::: "memory");  // Loading again is cheaper than holding on.
    }
  }
  TEMPRA_EACH_SUM {
    if (v * kLanes >= tile.columns) continue;
    store(hn::ConvertTo(Floats(), sums[r][v]), tile.sums + r * tile.step + v * kLanes);
  }
}

template <ByteTile::Way Way>
constexpr std::array<ByteFunction, ByteTile::kMostRows> byte_functions() {
  if constexpr (Way == ByteTile::quads && HWY_TARGET != HWY_AVX3) {
    return {};
  } else {
    return {multiply_bytes<Way, 1>, multiply_bytes<Way, 2>, multiply_bytes<Way, 3>,
            multiply_bytes<Way, 4>, multiply_bytes<Way, 5>, multiply_bytes<Way, 6>};
  }
}

constexpr decltype(Simd::byte_product) kByteProducts = {byte_functions<ByteTile::quads>(),
                                                        byte_functions<ByteTile::pairs>(),
                                                        byte_functions<ByteTile::singles>()};
#else
constexpr int kByteWidth = 0;
constexpr decltype(Simd::byte_product) kByteProducts = {};
#endif

}  // namespace tempra::cpu::TEMPRA_ISA
HWY_AFTER_NAMESPACE();
