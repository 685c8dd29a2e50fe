#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "tempra/tensor.hpp"

namespace tempra {

bool is_float(DType dtype);
/// float16 or bfloat16: stored narrow, computed in float32.
bool is_half(DType dtype);
bool is_integer(DType dtype);
bool is_unsigned(DType dtype);
/// The 8-bit floats and everything narrower. These are moved and cast, but have no arithmetic, and
/// count neither as floats nor as integers.
bool is_storage(DType dtype);
/// What a storage type is cast to and from: float32 or int32. Any other type is its own.
DType carrier(DType dtype);
/// The bits of an element that have a meaning.
int dtype_bits(DType dtype);
/// These two give the types that a graph may hold, so never string.
std::optional<DType> dtype_from_name(std::string_view name);
std::optional<DType> dtype_from_number(int64_t number);

/// Conversions to and from the 16-bit types' bits. They round to nearest, ties to even.
float from_float16(uint16_t bits);
uint16_t to_float16(float value);
float from_bfloat16(uint16_t bits);
uint16_t to_bfloat16(float value);

/// Element access for host tensors of any type. It is slow: for constants, checks and tests.
/// A float stored in an integer tensor is truncated and saturated, and NaN becomes 0.
/// For a storage type, the double is the element's value and the integer is its byte.
double get_double(const Tensor& tensor, int64_t index);
int64_t get_integer(const Tensor& tensor, int64_t index);
void set_double(const Tensor& tensor, int64_t index, double value);
void set_integer(const Tensor& tensor, int64_t index, int64_t value);

/// The product of `shape`. A negative size or an overflow is an error.
int64_t element_count(const std::vector<int64_t>& shape);
/// "[1,3,224,224]"
std::string shape_text(const std::vector<int64_t>& shape);

/// norm(found - expected) / norm(expected), or the plain norm where `expected` is all zero. Equal
/// infinities and two NaNs agree; any other value that is not finite gives infinity.
double relative_error(const Tensor& found, const Tensor& expected);

}  // namespace tempra
