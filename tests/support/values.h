// Small helpers for tests of tensors and errors.
#pragma once

#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "base/dtype.h"
#include "base/error.h"

namespace tempra::testing {

using Numbers = std::vector<double>;

inline Tensor make_tensor(DType dtype, std::vector<int64_t> shape, const Numbers& values) {
  Tensor tensor(dtype, std::move(shape));
  for (int64_t i = 0; i < tensor.size(); ++i) set_double(tensor, i, values.at(i));
  return tensor;
}

inline Numbers numbers(const Tensor& tensor) {
  Numbers values;
  for (int64_t i = 0; i < tensor.size(); ++i) values.push_back(get_double(tensor, i));
  return values;
}

/// Expects `action` to fail with this code and a message that has these words. Gives its node.
template <typename Action>
std::string expect_error(ErrorCode code, const std::vector<std::string>& words, Action action) {
  try {
    action();
  } catch (const Error& error) {
    std::string message = error.what();
    EXPECT_EQ(error.code(), code) << message;
    for (const std::string& word : words) {
      EXPECT_NE(message.find(word), std::string::npos) << word << " is not in: " << message;
    }
    return error.node();
  }
  ADD_FAILURE() << "no error that mentions " << join(words, ", ");
  return "";
}

}  // namespace tempra::testing
