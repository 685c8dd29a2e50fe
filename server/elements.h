// The elements of host tensors, as numbers and as text.
#pragma once

#include <string>

#include "tempra/tensor.hpp"

namespace tempra::server {

/// Calls `use` with a value of the C++ type for the dtype. False if there is no such number.
template <typename Use>
bool with_type(DType dtype, Use use) {
  switch (dtype) {
    case DType::boolean: use(bool{}); break;
    case DType::uint8: use(uint8_t{}); break;
    case DType::uint16: use(uint16_t{}); break;
    case DType::uint32: use(uint32_t{}); break;
    case DType::uint64: use(uint64_t{}); break;
    case DType::int8: use(int8_t{}); break;
    case DType::int16: use(int16_t{}); break;
    case DType::int32: use(int32_t{}); break;
    case DType::int64: use(int64_t{}); break;
    case DType::float32: use(float{}); break;
    case DType::float64: use(double{}); break;
    default: return false;
  }
  return true;
}

/// These two take those types, float16 and bfloat16.
double number_at(const Tensor& tensor, int64_t index);
/// The shortest text that reads back as the element; "nan", "inf" or "-inf" for those.
std::string text_at(const Tensor& tensor, int64_t index);

}  // namespace tempra::server
