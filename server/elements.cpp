#include "elements.h"

#include <fmt/format.h>

#include <bit>
#include <cmath>

#include "tempra/error.hpp"

namespace tempra::server {
namespace {

float widen(const Tensor& tensor, int64_t index) {
  if (tensor.dtype() != DType::float16 && tensor.dtype() != DType::bfloat16) {
    throw Error(ErrorCode::unsupported,
                fmt::format("cannot show elements of {}", dtype_name(tensor.dtype())));
  }
  const uint32_t bits = tensor.data<uint16_t>()[index];
  if (tensor.dtype() == DType::bfloat16) return std::bit_cast<float>(bits << 16);
  const int exponent = static_cast<int>(bits >> 10 & 31);
  const auto fraction = static_cast<float>(bits & 1023);
  const float size = exponent == 0    ? std::ldexp(fraction, -24)
                     : exponent != 31 ? std::ldexp(fraction + 1024, exponent - 25)
                     : fraction == 0  ? INFINITY
                                      : NAN;
  return bits >> 15 ? -size : size;
}

}  // namespace

double number_at(const Tensor& tensor, int64_t index) {
  double number = 0;
  auto read = [&]<typename T>(T) { number = static_cast<double>(tensor.data<T>()[index]); };
  return with_type(tensor.dtype(), read) ? number : widen(tensor, index);
}

std::string text_at(const Tensor& tensor, int64_t index) {
  std::string text;
  auto read = [&]<typename T>(T) { text = fmt::format("{}", tensor.data<T>()[index]); };
  if (!with_type(tensor.dtype(), read)) text = fmt::format("{}", widen(tensor, index));
  return text == "-nan" ? "nan" : text;
}

}  // namespace tempra::server
