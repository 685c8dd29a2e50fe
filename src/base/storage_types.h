// The values that the bytes of the storage types stand for (see is_storage in dtype.h).
#pragma once

#include <cstdint>

#include "tempra/tensor.hpp"

namespace tempra {

/// A small float with a sign, an exponent and a mantissa: any but float8_e8m0fnu.
struct Minifloat {
  int mantissa;       ///< How many bits it has.
  int bias;           ///< Of the exponent.
  uint32_t sign;      ///< The sign's bit.
  uint32_t largest;   ///< The code of the largest finite value.
  uint32_t overflow;  ///< The code for anything larger. It is an infinity if it is not `nan`.
  uint32_t nan;       ///< Where this is `sign`, there is no negative zero or else no NaN.
};

const Minifloat& minifloat(DType dtype);

float decode_byte(DType dtype, uint8_t byte);
/// A float rounds to nearest, with ties to even (for float8_e8m0fnu, up). One that is too large
/// becomes infinity, else NaN, else the largest value: the first that the type has. For an integer
/// type, `value` is truncated and wraps.
uint8_t encode_byte(DType dtype, float value);

/// The lowest and highest finite values of an integer or storage type.
double lowest_value(DType dtype);
double highest_value(DType dtype);

}  // namespace tempra
