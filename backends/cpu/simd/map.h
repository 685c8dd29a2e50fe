// Elementwise functions and copies over blocks of floats.
#pragma once

#include <utility>

#include "simd/vector.h"

HWY_BEFORE_NAMESPACE();
namespace tempra::cpu::TEMPRA_ISA {

using ir::Opcode;

HWY_INLINE V truth(hn::Mask<Floats> holds) { return hn::IfThenElseZero(holds, splat(1)); }

template <Opcode Fn>
HWY_INLINE V compute(V a, V b, V c) {
  switch (Fn) {
    case Opcode::neg: return hn::Neg(a);
    case Opcode::abs: return hn::Abs(a);
    case Opcode::relu: return at_least(a, zero());
    case Opcode::round: return hn::Round(a);
    case Opcode::sqrt: return hn::Sqrt(a);
    case Opcode::exp: return exp(a);
    case Opcode::tanh: return tanh(a);
    case Opcode::erf: return erf(a);
    case Opcode::sigmoid: return sigmoid(a);
    case Opcode::gelu: return gelu(a);
    case Opcode::gelu_tanh: return gelu_tanh(a);
    case Opcode::is_nan: return truth(hn::IsNaN(a));
    case Opcode::bit_not: return truth(a == zero());
    case Opcode::add: return a + b;
    case Opcode::sub: return a - b;
    case Opcode::mul:
    case Opcode::bit_and: return a * b;
    case Opcode::div: return a / b;
    case Opcode::min: return minimum(a, b);
    case Opcode::max: return maximum(a, b);
    case Opcode::bit_or: return hn::Max(a, b);
    case Opcode::bit_xor: return hn::Abs(a - b);
    case Opcode::equal: return truth(a == b);
    case Opcode::less: return truth(a < b);
    case Opcode::less_equal: return truth(a <= b);
    default: return hn::IfThenElse(a == zero(), c, b);
  }
}

template <Opcode Fn, int Arity>
void map(const Strided* operands, Strided to, int64_t rows, int64_t columns) {
  constexpr int kTogether = 4;
  // An operand that is the same along a row is read from a vector's worth of copies.
  alignas(64) float copies[Arity][kLanes];
  for (int64_t row = 0; row < rows; ++row) {
    const float* from[Arity];
    int64_t steps[Arity];
    TEMPRA_UNROLL
    for (int k = 0; k < Arity; ++k) {
      from[k] = operands[k].row<float>(row);
      steps[k] = operands[k].column_step * kLanes;
      if (steps[k] == 0) store(splat(*std::exchange(from[k], copies[k])), copies[k]);
    }
    float* out = to.row<float>(row);
    int64_t left = columns;
    V x[3] = {zero(), zero(), zero()};
    for (; left >= kTogether * kLanes; left -= kTogether * kLanes, out += kTogether * kLanes) {
      V results[kTogether];
      TEMPRA_UNROLL
      for (V& result : results) {
        TEMPRA_UNROLL
        for (int k = 0; k < Arity; ++k) x[k] = load(std::exchange(from[k], from[k] + steps[k]));
        result = compute<Fn>(x[0], x[1], x[2]);
      }
      TEMPRA_UNROLL
      for (int v = 0; v < kTogether; ++v) store(results[v], out + v * kLanes);
    }
    for (; left > 0; left -= kLanes, out += kLanes) {
      TEMPRA_UNROLL
      for (int k = 0; k < Arity; ++k) x[k] = load(std::exchange(from[k], from[k] + steps[k]), left);
      store(compute<Fn>(x[0], x[1], x[2]), out, left);
    }
  }
}

inline MapFunction find_map(Opcode fn) {
#define TEMPRA_MAP(name, arity) \
  case Opcode::name: return map<Opcode::name, arity>
  switch (fn) {
    TEMPRA_MAP(neg, 1);
    TEMPRA_MAP(abs, 1);
    TEMPRA_MAP(relu, 1);
    TEMPRA_MAP(round, 1);
    TEMPRA_MAP(sqrt, 1);
    TEMPRA_MAP(exp, 1);
    TEMPRA_MAP(tanh, 1);
    TEMPRA_MAP(erf, 1);
    TEMPRA_MAP(sigmoid, 1);
    TEMPRA_MAP(gelu, 1);
    TEMPRA_MAP(gelu_tanh, 1);
    TEMPRA_MAP(is_nan, 1);
    TEMPRA_MAP(bit_not, 1);
    TEMPRA_MAP(add, 2);
    TEMPRA_MAP(sub, 2);
    TEMPRA_MAP(mul, 2);
    TEMPRA_MAP(div, 2);
    TEMPRA_MAP(min, 2);
    TEMPRA_MAP(max, 2);
    TEMPRA_MAP(bit_and, 2);
    TEMPRA_MAP(bit_or, 2);
    TEMPRA_MAP(bit_xor, 2);
    TEMPRA_MAP(equal, 2);
    TEMPRA_MAP(less, 2);
    TEMPRA_MAP(less_equal, 2);
    TEMPRA_MAP(select, 3);
    default: return nullptr;
  }
#undef TEMPRA_MAP
}

HWY_INLINE void transpose_4x4(const float* from, int64_t from_step, float* to, int64_t to_step) {
  hn::FixedTag<float, 4> d;
  auto a = hn::LoadU(d, from);
  auto b = hn::LoadU(d, from + from_step);
  auto c = hn::LoadU(d, from + 2 * from_step);
  auto e = hn::LoadU(d, from + 3 * from_step);
  auto low_even = hn::InterleaveLower(d, a, c);
  auto low_odd = hn::InterleaveLower(d, b, e);
  auto high_even = hn::InterleaveUpper(d, a, c);
  auto high_odd = hn::InterleaveUpper(d, b, e);
  hn::StoreU(hn::InterleaveLower(d, low_even, low_odd), d, to);
  hn::StoreU(hn::InterleaveUpper(d, low_even, low_odd), d, to + to_step);
  hn::StoreU(hn::InterleaveLower(d, high_even, high_odd), d, to + 2 * to_step);
  hn::StoreU(hn::InterleaveUpper(d, high_even, high_odd), d, to + 3 * to_step);
}

inline void copy(Strided from, Strided to, int64_t rows, int64_t columns) {
  int64_t step = from.column_step;
  int64_t turned_rows = from.row_step == 1 && step != 1 ? rows / 4 * 4 : 0;
  int64_t turned_columns = columns / 4 * 4;
  for (int64_t column = 0; column < turned_columns && turned_rows > 0; column += 4) {
    for (int64_t row = 0; row < turned_rows; row += 4) {
      transpose_4x4(from.row<float>(row) + column * step, step, to.row<float>(row) + column,
                    to.row_step);
    }
  }
  for (int64_t row = 0; row < rows; ++row) {
    const float* in = from.row<float>(row);
    float* out = to.row<float>(row);
    int64_t column = row < turned_rows ? turned_columns : 0;
    if (step == 1) {
      for (; column + kLanes <= columns; column += kLanes) store(load(in + column), out + column);
    } else if (step == 0) {
      for (; column + kLanes <= columns; column += kLanes) store(splat(*in), out + column);
    }
    for (; column < columns; ++column) out[column] = in[column * step];
  }
}

/// Highway's stand-in for older processors knows neither infinity nor rounding.
constexpr bool kHasFloat16 = kHasMasks;
using Halves = hn::Rebind<hwy::float16_t, Floats>;

inline void widen_float16(const uint16_t* from, float* to, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const void* bits = from + i;
    uint16_t tail[kLanes] = {};
    if (count - i < kLanes) bits = std::memcpy(tail, bits, (count - i) * sizeof(uint16_t));
    auto halves = hn::LoadU(Halves(), static_cast<const hwy::float16_t*>(bits));
    store(hn::PromoteTo(Floats(), halves), to + i, count - i);
  }
}

inline void narrow_float16(const float* from, uint16_t* to, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) {
    uint16_t tail[kLanes];
    void* bits = count - i < kLanes ? tail : to + i;
    auto halves = hn::DemoteTo(Halves(), load(from + i, count - i));
    hn::StoreU(halves, Halves(), static_cast<hwy::float16_t*>(bits));
    if (bits == tail) std::memcpy(to + i, tail, (count - i) * sizeof(uint16_t));
  }
}

}  // namespace tempra::cpu::TEMPRA_ISA
HWY_AFTER_NAMESPACE();
