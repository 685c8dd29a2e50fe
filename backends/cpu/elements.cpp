#include "elements.h"

#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <numbers>
#include <type_traits>

#include "base/error.h"
#include "base/storage_types.h"

namespace tempra::cpu {
namespace {

using ir::Opcode;

template <typename S, typename W>
struct Plain {
  using Stored = S;
  using Wide = W;
  static W widen(S x) { return x; }
  static S narrow(W x) { return static_cast<S>(x); }
};

struct Bool : Plain<uint8_t, float> {
  static float widen(uint8_t x) { return x != 0 ? 1 : 0; }
  static uint8_t narrow(float x) { return x != 0 ? 1 : 0; }
};

struct Float16 : Plain<uint16_t, float> {
  static float widen(uint16_t x) { return from_float16(x); }
  static uint16_t narrow(float x) { return to_float16(x); }
};

struct BFloat16 : Plain<uint16_t, float> {
  static float widen(uint16_t x) { return std::bit_cast<float>(uint32_t{x} << 16); }
  static uint16_t narrow(float x) { return to_bfloat16(x); }
};

template <typename Use>
auto with_format(DType dtype, Use use) {
  switch (dtype) {
    case DType::float32: return use(Plain<float, float>());
    case DType::float64: return use(Plain<double, double>());
    case DType::float16: return use(Float16());
    case DType::bfloat16: return use(BFloat16());
    case DType::boolean: return use(Bool());
    case DType::int8: return use(Plain<int8_t, int64_t>());
    case DType::int16: return use(Plain<int16_t, int64_t>());
    case DType::int32: return use(Plain<int32_t, int64_t>());
    case DType::int64: return use(Plain<int64_t, int64_t>());
    case DType::uint8: return use(Plain<uint8_t, uint64_t>());
    case DType::uint16: return use(Plain<uint16_t, uint64_t>());
    case DType::uint32: return use(Plain<uint32_t, uint64_t>());
    case DType::uint64: return use(Plain<uint64_t, uint64_t>());
    default: break;
  }
  if (is_storage(dtype)) return use(Plain<uint8_t, uint64_t>());
  fail(ErrorCode::unsupported, "the CPU back end has no {}", dtype_name(dtype));
}

template <typename From, typename To, typename Convert>
void convert(Strided from, Strided to, int64_t rows, int64_t columns, Convert f) {
  for (int64_t row = 0; row < rows; ++row) {
    const From* in = from.row<From>(row);
    To* out = to.row<To>(row);
#pragma GCC unroll 4
    for (int64_t i = 0; i < columns; ++i) out[i * to.column_step] = f(in[i * from.column_step]);
  }
}

/// A scalar function with one or two operands of type T, as a MapFunction.
template <typename T, typename Result = T, typename Function>
MapFunction each(Function /*f*/) {
  return [](const Strided* operands, Strided to, int64_t rows, int64_t columns) {
    if constexpr (std::is_invocable_v<Function, T>) {
      convert<T, Result>(operands[0], to, rows, columns,
                         [](T x) { return static_cast<Result>(Function()(x)); });
    } else {
      int64_t a_step = operands[0].column_step;
      int64_t b_step = operands[1].column_step;
      for (int64_t row = 0; row < rows; ++row) {
        const T* a = operands[0].row<T>(row);
        const T* b = operands[1].row<T>(row);
        auto* out = to.row<Result>(row);
        for (int64_t i = 0; i < columns; ++i) {
          out[i] = static_cast<Result>(Function()(a[i * a_step], b[i * b_step]));
        }
      }
    }
  };
}

template <typename T>
void select(const Strided* operands, Strided to, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t i = 0; i < columns; ++i) {
      const Strided& from =
          operands[operands[0].row<float>(row)[i * operands[0].column_step] != 0 ? 1 : 2];
      to.row<T>(row)[i] = from.row<T>(row)[i * from.column_step];
    }
  }
}

template <typename T>
MapFunction real_function(Opcode fn) {
  switch (fn) {
    case Opcode::neg: return each<T>([](T x) { return -x; });
    case Opcode::abs: return each<T>([](T x) { return std::abs(x); });
    case Opcode::floor: return each<T>([](T x) { return std::floor(x); });
    case Opcode::ceil: return each<T>([](T x) { return std::ceil(x); });
    case Opcode::round: return each<T>([](T x) { return std::nearbyint(x); });
    case Opcode::sqrt: return each<T>([](T x) { return std::sqrt(x); });
    case Opcode::exp: return each<T>([](T x) { return std::exp(x); });
    case Opcode::log: return each<T>([](T x) { return std::log(x); });
    case Opcode::sin: return each<T>([](T x) { return std::sin(x); });
    case Opcode::cos: return each<T>([](T x) { return std::cos(x); });
    case Opcode::tan: return each<T>([](T x) { return std::tan(x); });
    case Opcode::asin: return each<T>([](T x) { return std::asin(x); });
    case Opcode::acos: return each<T>([](T x) { return std::acos(x); });
    case Opcode::atan: return each<T>([](T x) { return std::atan(x); });
    case Opcode::sinh: return each<T>([](T x) { return std::sinh(x); });
    case Opcode::cosh: return each<T>([](T x) { return std::cosh(x); });
    case Opcode::tanh: return each<T>([](T x) { return std::tanh(x); });
    case Opcode::asinh: return each<T>([](T x) { return std::asinh(x); });
    case Opcode::acosh: return each<T>([](T x) { return std::acosh(x); });
    case Opcode::atanh: return each<T>([](T x) { return std::atanh(x); });
    case Opcode::erf: return each<T>([](T x) { return std::erf(x); });
    case Opcode::sigmoid: return each<T>([](T x) { return 1 / (1 + std::exp(-x)); });
    case Opcode::softplus:
      return each<T>([](T x) { return (x > 0 ? x : 0) + std::log1p(std::exp(-std::abs(x))); });
    case Opcode::gelu:
      return each<T>([](T x) { return x / 2 * std::erfc(-x / std::numbers::sqrt2); });
    case Opcode::gelu_tanh:
      return each<T>([](T x) {
        return x / (1 + std::exp(-std::sqrt(8 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
      });
    case Opcode::add: return each<T>([](T a, T b) { return a + b; });
    case Opcode::sub: return each<T>([](T a, T b) { return a - b; });
    case Opcode::mul: return each<T>([](T a, T b) { return a * b; });
    case Opcode::div: return each<T>([](T a, T b) { return a / b; });
    case Opcode::fmod: return each<T>([](T a, T b) { return std::fmod(a, b); });
    case Opcode::mod:
      return each<T>([](T a, T b) {
        T rest = std::fmod(a, b);
        return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
      });
    case Opcode::pow: return each<T>([](T a, T b) { return std::pow(a, b); });
    default: return nullptr;
  }
}

/// Dividing the lowest integer by -1 would trap.
template <typename T>
T remainder(T a, T b) {
  return b == 0 || (std::is_signed_v<T> && b == T(-1)) ? 0 : a % b;
}

template <typename T>
MapFunction integer_function(Opcode fn, uint64_t bits) {
  using U = uint64_t;  // Its arithmetic wraps.
  switch (fn) {
    case Opcode::neg: return each<U>([](U x) { return -x; });
    case Opcode::abs: return each<T>([](T x) { return x > 0 ? U(x) : -U(x); });
    case Opcode::bit_not: return each<U>([](U x) { return ~x; });
    case Opcode::add: return each<U>([](U a, U b) { return a + b; });
    case Opcode::sub: return each<U>([](U a, U b) { return a - b; });
    case Opcode::mul: return each<U>([](U a, U b) { return a * b; });
    case Opcode::div:
      return each<T>([](T a, T b) {
        return b == 0 ? 0 : std::is_signed_v<T> && b == T(-1) ? -U(a) : U(a / b);
      });
    case Opcode::fmod: return each<T>([](T a, T b) { return remainder(a, b); });
    case Opcode::mod:
      return each<T>([](T a, T b) {
        T rest = remainder(a, b);
        return rest != 0 && (rest > 0) != (b > 0) ? rest + b : rest;
      });
    case Opcode::bit_and: return each<U>([](U a, U b) { return a & b; });
    case Opcode::bit_or: return each<U>([](U a, U b) { return a | b; });
    case Opcode::bit_xor: return each<U>([](U a, U b) { return a ^ b; });
    case Opcode::shift_left: return each<U>([](U a, U b) { return b < 64 ? a << b : 0; });
    case Opcode::shift_right:
      if (bits == 8) return each<T>([](T a, T b) { return U(b) < 8 ? a >> b : 0; });
      if (bits == 16) return each<T>([](T a, T b) { return U(b) < 16 ? a >> b : 0; });
      if (bits == 32) return each<T>([](T a, T b) { return U(b) < 32 ? a >> b : 0; });
      return each<T>([](T a, T b) { return U(b) < 64 ? a >> b : 0; });
    default: return nullptr;
  }
}

template <typename T>
MapFunction scalar_function(Opcode fn, DType dtype) {
  switch (fn) {
    case Opcode::sign:
      return each<T>([](T x) { return x == 0 || std::isnan(x) ? x : T(x > 0 ? 1 : -1); });
    case Opcode::relu: return each<T>([](T x) { return x <= 0 ? 0 : x; });
    case Opcode::is_nan: return each<T, float>([](T x) { return std::isnan(x); });
    case Opcode::min: return each<T>([](T a, T b) { return a < b || std::isnan(a) ? a : b; });
    case Opcode::max: return each<T>([](T a, T b) { return a > b || std::isnan(a) ? a : b; });
    case Opcode::equal: return each<T, float>([](T a, T b) { return a == b; });
    case Opcode::less: return each<T, float>([](T a, T b) { return a < b; });
    case Opcode::less_equal: return each<T, float>([](T a, T b) { return a <= b; });
    case Opcode::select: return select<T>;
    default:
      if constexpr (std::is_floating_point_v<T>) {
        return real_function<T>(fn);
      } else {
        return integer_function<T>(fn, 8 * dtype_size(dtype));
      }
  }
}

/// A float becomes an integer by truncation, within the integer's range.
template <typename From, typename Format>
MapFunction cast_function() {
  using Stored = typename Format::Stored;
  using Wide = typename Format::Wide;
  return each<From, Wide>([](From x) -> Wide {
    if constexpr (std::is_floating_point_v<From> && std::is_integral_v<Wide>) {
      using Limits = std::numeric_limits<Stored>;
      if (std::isnan(x)) return 0;
      if constexpr (sizeof(Stored) <= 2) {  // Quantized tensors: no branch depends on the data.
        return static_cast<int32_t>(
            std::min<From>(std::max<From>(x, Limits::min()), Limits::max()));
      }
      if (x <= static_cast<From>(Limits::min())) return Limits::min();
      if (x >= static_cast<From>(Limits::max())) return Limits::max();
    }
    if constexpr (std::is_same_v<Format, Bool>) return x != 0;
    return Format::widen(Format::narrow(static_cast<Wide>(x)));
  });
}

void round_to_float16(const Strided* operands, Strided to, int64_t rows, int64_t columns) {
  constexpr int64_t kPiece = 256;
  uint16_t halves[kPiece];
  int64_t step = operands[0].column_step;
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t i = 0; i < columns; i += kPiece) {
      int64_t count = std::min(kPiece, columns - i);
      store(DType::float16, {operands[0].row<float>(row) + i * step, 0, step}, {halves}, 1, count);
      load(DType::float16, {halves}, {to.row<float>(row) + i}, 1, count);
    }
  }
}

void copy_floats(const Strided* operands, Strided to, int64_t rows, int64_t columns) {
  simd().copy(operands[0], to, rows, columns);
}

template <DType dtype>
MapFunction small_float_cast(bool decodes) {
  if (!decodes) return each<float, uint64_t>([](float x) { return encode_byte(dtype, x); });
  return [](const Strided* operands, Strided to, int64_t rows, int64_t columns) {
    static const auto values = [] {
      std::array<float, 256> all{};
      for (size_t byte = 0; byte < all.size(); ++byte) all[byte] = decode_byte(dtype, byte);
      return all;
    }();
    convert<uint64_t, float>(operands[0], to, rows, columns, [](uint8_t x) { return values[x]; });
  };
}

/// Both directions keep the low bits, and a decoded integer's `sign` spreads from there.
template <int64_t mask, int64_t sign>
MapFunction small_integer_cast(bool decodes) {
  if (!decodes) return each<int64_t>([](int64_t x) { return x & mask; });
  return each<int64_t>([](int64_t x) { return ((x & mask) ^ sign) - sign; });
}

MapFunction storage_cast(DType dtype, bool decodes) {
  switch (dtype) {
    case DType::float8_e4m3fn: return small_float_cast<DType::float8_e4m3fn>(decodes);
    case DType::float8_e4m3fnuz: return small_float_cast<DType::float8_e4m3fnuz>(decodes);
    case DType::float8_e5m2: return small_float_cast<DType::float8_e5m2>(decodes);
    case DType::float8_e5m2fnuz: return small_float_cast<DType::float8_e5m2fnuz>(decodes);
    case DType::float8_e8m0fnu: return small_float_cast<DType::float8_e8m0fnu>(decodes);
    case DType::float4_e2m1fn: return small_float_cast<DType::float4_e2m1fn>(decodes);
    case DType::int4: return small_integer_cast<15, 8>(decodes);
    case DType::uint4: return small_integer_cast<15, 0>(decodes);
    case DType::int2: return small_integer_cast<3, 2>(decodes);
    default: return small_integer_cast<3, 0>(decodes);
  }
}

MapFunction find_bitcast(DType from, DType to) {
  return with_format(from, [&]<typename From>(From) {
    return with_format(to, []<typename To>(To) -> MapFunction {
      if constexpr (sizeof(typename From::Stored) == sizeof(typename To::Stored)) {
        return each<typename From::Wide, typename To::Wide>([](typename From::Wide x) {
          return To::widen(std::bit_cast<typename To::Stored>(From::narrow(x)));
        });
      } else {
        return nullptr;
      }
    });
  });
}

MapFunction find_cast(DType from, DType to) {
  if (is_storage(from) != is_storage(to)) {
    return storage_cast(is_storage(from) ? from : to, is_storage(from));
  }
  if (wide(from) == DType::float32 && to == DType::float32) return copy_floats;
  if (wide(from) == DType::float32 && to == DType::float16) return round_to_float16;
  // Processors convert signed integers faster, and these all fit.
  if (is_unsigned(from) && from != DType::uint64) from = DType::int64;
  return with_wide(from, [&]<typename From>(From) {
    return with_format(to, []<typename Format>(Format) { return cast_function<From, Format>(); });
  });
}

}  // namespace

DType wide(DType dtype) {
  if (dtype == DType::float32 || dtype == DType::float64) return dtype;
  if (is_storage(dtype)) return DType::uint64;
  if (!is_integer(dtype)) return DType::float32;
  return is_unsigned(dtype) ? DType::uint64 : DType::int64;
}

void load(DType dtype, Strided from, Strided to, int64_t rows, int64_t columns) {
  if (dtype == DType::float32) return simd().copy(from, to, rows, columns);
  if (auto widen = simd().from_float16; dtype == DType::float16 && from.column_step == 1 && widen) {
    for (int64_t i = 0; i < rows; ++i) widen(from.row<uint16_t>(i), to.row<float>(i), columns);
    return;
  }
  with_format(dtype, [&]<typename F>(F) {
    convert<typename F::Stored, typename F::Wide>(from, to, rows, columns,
                                                  [](auto x) { return F::widen(x); });
  });
}

void store(DType dtype, Strided from, Strided to, int64_t rows, int64_t columns) {
  if (dtype == DType::float32 && to.column_step == 1) return simd().copy(from, to, rows, columns);
  if (dtype == DType::float32 && to.row_step == 1 && rows >= 4) {
    return simd().copy({from.data, from.column_step, from.row_step}, {to.data, to.column_step},
                       columns, rows);
  }
  bool adjacent = from.column_step == 1 && to.column_step == 1;
  if (auto narrow = simd().to_float16; dtype == DType::float16 && adjacent && narrow) {
    for (int64_t i = 0; i < rows; ++i) narrow(from.row<float>(i), to.row<uint16_t>(i), columns);
    return;
  }
  with_format(dtype, [&]<typename F>(F) {
    convert<typename F::Wide, typename F::Stored>(from, to, rows, columns,
                                                  [](auto x) { return F::narrow(x); });
  });
}

void load_bytes(const ByteFloats& format, Strided from, Strided to, int64_t rows, int64_t columns) {
  if (from.column_step == 1) {
    for (int64_t i = 0; i < rows; ++i) format.widen(from.row<char>(i), to.row<float>(i), columns);
  } else if (&format == &simd().int8) {
    convert<int8_t, float>(from, to, rows, columns, [](int8_t x) { return x; });
  } else {
    convert<uint8_t, float>(from, to, rows, columns, [](uint8_t x) { return x; });
  }
}

void store_bytes(const ByteFloats& format, Strided from, Strided to, int64_t rows,
                 int64_t columns) {
  if (from.column_step == 1 && to.column_step == 1) {
    for (int64_t i = 0; i < rows; ++i) format.narrow(from.row<float>(i), to.row<char>(i), columns);
  } else {
    convert<float, uint8_t>(from, to, rows, columns,
                            [](float x) { return static_cast<uint8_t>(static_cast<int>(x)); });
  }
}

void gather(DType dtype, const void* base, const int64_t* offsets, void* to, int64_t count) {
  with_format(dtype, [&]<typename F>(F) {
    const auto* in = static_cast<const typename F::Stored*>(base);
    auto* out = static_cast<typename F::Wide*>(to);
    for (int64_t i = 0; i < count; ++i)
      out[i] = offsets[i] == kNowhere ? 0 : F::widen(in[offsets[i]]);
  });
}

MapFunction find_function(Opcode fn, DType operand, DType result) {
  if (fn == Opcode::cast) return find_cast(operand, result);
  if (fn == Opcode::bitcast) return find_bitcast(operand, result);
  MapFunction found = wide(operand) == DType::float32 ? simd().map(fn) : nullptr;
  if (operand == DType::boolean && fn == Opcode::shift_left) {
    found = each<float>([](float a) { return a; });
  } else if (operand == DType::boolean && fn == Opcode::shift_right) {
    found = each<float>([](float a, float b) { return a != 0 && b == 0; });
  }
  if (found == nullptr) {
    found = with_wide(operand, [&]<typename T>(T) { return scalar_function<T>(fn, operand); });
  }
  if (found == nullptr) {
    fail(ErrorCode::internal, "{} does not take {}", ir::info(fn).name, dtype_name(operand));
  }
  return found;
}

MapFunction find_wrap(DType dtype) {
  return is_integer(dtype) && dtype != wide(dtype) ? find_cast(wide(dtype), dtype) : nullptr;
}

}  // namespace tempra::cpu
