#include "base/storage_types.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "base/dtype.h"
#include "base/error.h"

namespace tempra {
namespace {

bool is_signed_integer(DType dtype) {
  return dtype == DType::int4 || dtype == DType::int2 || (is_integer(dtype) && !is_unsigned(dtype));
}

bool has_one_zero(const Minifloat& format) { return format.overflow == format.sign; }

float decode(const Minifloat& format, uint32_t byte) {
  uint32_t code = byte & (format.sign - 1);
  if (has_one_zero(format) && byte == format.sign) return NAN;
  float size = code == format.overflow && code != format.nan ? INFINITY : NAN;
  if (code <= format.largest) {
    // A subnormal has the exponent 1 and no leading one.
    int exponent = std::max(static_cast<int>(code >> format.mantissa), 1);
    auto digits = static_cast<float>(code - ((exponent - 1) << format.mantissa));
    size = std::ldexp(digits, exponent - format.bias - format.mantissa);
  }
  return (byte & format.sign) != 0 ? -size : size;
}

uint32_t encode(const Minifloat& format, float value) {
  uint32_t sign = std::signbit(value) ? format.sign : 0;
  if (std::isnan(value)) return format.nan | sign;
  auto bits = std::bit_cast<uint32_t>(std::fabs(value));
  int dropped = 23 - format.mantissa;
  uint32_t code = 0;
  if (bits >> 23 > 127u - format.bias) {
    uint32_t rounded = (bits + (1u << (dropped - 1)) - 1 + ((bits >> dropped) & 1)) >> dropped;
    code = rounded - ((127 - format.bias) << format.mantissa);
  } else {
    float steps = std::ldexp(std::fabs(value), format.bias - 1 + format.mantissa);
    code = static_cast<uint32_t>(std::nearbyint(steps));
  }
  if (code > format.largest) code = format.overflow;
  return code == 0 && has_one_zero(format) ? 0 : code | sign;
}

}  // namespace

const Minifloat& minifloat(DType dtype) {
  static constexpr Minifloat kE4M3{3, 7, 0x80, 0x7e, 0x7f, 0x7f};
  static constexpr Minifloat kE4M3OneZero{3, 8, 0x80, 0x7f, 0x80, 0x80};
  static constexpr Minifloat kE5M2{2, 15, 0x80, 0x7b, 0x7c, 0x7e};
  static constexpr Minifloat kE5M2OneZero{2, 16, 0x80, 0x7f, 0x80, 0x80};
  static constexpr Minifloat kE2M1{1, 1, 0x8, 0x7, 0x7, 0x8};
  switch (dtype) {
    case DType::float8_e4m3fn: return kE4M3;
    case DType::float8_e4m3fnuz: return kE4M3OneZero;
    case DType::float8_e5m2: return kE5M2;
    case DType::float8_e5m2fnuz: return kE5M2OneZero;
    case DType::float4_e2m1fn: return kE2M1;
    default: fail(ErrorCode::internal, "{} is not a small float", dtype_name(dtype));
  }
}

float decode_byte(DType dtype, uint8_t byte) {
  switch (dtype) {
    case DType::uint4: return static_cast<float>(byte & 15);
    case DType::uint2: return static_cast<float>(byte & 3);
    case DType::int4: return static_cast<float>(((byte & 15) ^ 8) - 8);
    case DType::int2: return static_cast<float>(((byte & 3) ^ 2) - 2);
    case DType::float8_e8m0fnu: return byte == 0xff ? NAN : std::ldexp(1.0f, byte - 127);
    default: return decode(minifloat(dtype), byte);
  }
}

uint8_t encode_byte(DType dtype, float value) {
  if (carrier(dtype) == DType::int32) {
    auto whole = std::fabs(value) < 0x1p31f ? static_cast<int32_t>(value) : 0;
    return whole & ((1 << dtype_bits(dtype)) - 1);
  }
  if (dtype != DType::float8_e8m0fnu) return encode(minifloat(dtype), value);
  auto bits = std::bit_cast<uint32_t>(value);
  if (bits == 0 || bits >= 0x7f800000u) return 0xff;  // It has no zero and no sign.
  return bits < 0x600000u ? 0 : (bits + 0x400000u) >> 23;
}

double lowest_value(DType dtype) {
  if (dtype == DType::float8_e8m0fnu) return 0x1p-127;
  if (is_float(carrier(dtype))) return -highest_value(dtype);
  return is_signed_integer(dtype) ? -highest_value(dtype) - 1 : 0;
}

double highest_value(DType dtype) {
  if (dtype == DType::float8_e8m0fnu) return 0x1p127;
  if (is_float(carrier(dtype))) return decode_byte(dtype, minifloat(dtype).largest);
  return std::ldexp(1.0, dtype_bits(dtype) - (is_signed_integer(dtype) ? 1 : 0)) - 1;
}

}  // namespace tempra
