#include "base/text.h"

#include <algorithm>

#include "base/dtype.h"
#include "base/error.h"

namespace tempra {

int64_t text_width(const Tensor& strings) {
  size_t width = 0;
  for (int64_t i = 0; i < strings.size(); ++i) {
    width = std::max(width, strings.data<std::string>()[i].size());
  }
  return static_cast<int64_t>(width);
}

Tensor encode_text(const Tensor& strings, int64_t least_width) {
  std::vector<int64_t> shape = strings.shape();
  int64_t width = shape.emplace_back(std::max(text_width(strings), least_width));
  Tensor codes(DType::uint16, shape);
  std::fill_n(codes.data<uint16_t>(), codes.size(), 0);
  for (int64_t i = 0; i < strings.size(); ++i) {
    const std::string& text = strings.data<std::string>()[i];
    std::transform(text.begin(), text.end(), codes.data<uint16_t>() + i * width,
                   [](unsigned char byte) { return byte + 1; });
  }
  return codes;
}

Tensor decode_text(const Tensor& codes) {
  std::vector<int64_t> shape = codes.shape();
  if (codes.dtype() != DType::uint16 || shape.empty()) {
    fail(ErrorCode::invalid_engine, "expected the codes of strings, found {}{}",
         dtype_name(codes.dtype()), shape_text(shape));
  }
  int64_t width = shape.back();
  shape.pop_back();
  Tensor strings(DType::string, shape);
  for (int64_t i = 0; i < strings.size(); ++i) {
    const uint16_t* row = codes.data<uint16_t>() + i * width;
    for (int64_t k = 0; k < width && row[k] != 0; ++k) {
      strings.data<std::string>()[i].push_back(static_cast<char>(row[k] - 1));
    }
  }
  return strings;
}

}  // namespace tempra
