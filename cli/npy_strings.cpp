#include "npy_strings.h"

#include <algorithm>
#include <filesystem>
#include <system_error>

#include "tempra/error.hpp"

namespace tempra::cli {
namespace {

/// A path is the standard library's one converter between encodings that needs no locale.
template <typename Convert>
auto recode(Convert convert) {
  try {
    return convert();
  } catch (const std::system_error&) {
    throw Error(ErrorCode::invalid_argument, "a string is not valid Unicode");
  }
}

template <typename Letter>
std::basic_string<Letter> row_of(const Tensor& letters, int64_t index) {
  const int64_t width = letters.shape().back();
  std::basic_string<Letter> row(letters.data<Letter>() + index * width, width);
  return row.erase(row.find_last_not_of(Letter()) + 1);
}

}  // namespace

Tensor from_letters(const Tensor& letters) {
  Tensor strings(DType::string, {letters.shape().begin(), letters.shape().end() - 1});
  for (int64_t i = 0; i < strings.size(); ++i) {
    strings.data<std::string>()[i] =
        letters.dtype() == DType::uint8
            ? row_of<char>(letters, i)
            : recode([&] { return std::filesystem::path(row_of<char32_t>(letters, i)).string(); });
  }
  return strings;
}

Tensor to_letters(const Tensor& strings) {
  std::vector<std::u32string> rows;
  int64_t width = 1;
  for (int64_t i = 0; i < strings.size(); ++i) {
    const std::filesystem::path text = strings.data<std::string>()[i];
    rows.push_back(recode([&] { return text.u32string(); }));
    width = std::max(width, std::ssize(rows.back()));
  }
  std::vector<int64_t> shape = strings.shape();
  shape.push_back(width);
  Tensor letters(DType::uint32, shape);
  auto* next = letters.data<uint32_t>();
  for (std::u32string& row : rows) {
    row.resize(width);
    next = std::copy(row.begin(), row.end(), next);
  }
  return letters;
}

}  // namespace tempra::cli
