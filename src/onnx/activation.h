// The activations that recurrent and fused operators name in an attribute.
#pragma once

#include <array>
#include <span>
#include <string_view>

#include "onnx/value.h"

namespace tempra::onnx {

struct Activation {
  /// In any case of letters. An unknown name is an error.
  static Activation named(std::string_view name);

  /// Takes its first and second parameter, if it has them, from the fronts of these lists.
  void take_parameters(std::span<const double>& firsts, std::span<const double>& seconds);
  Value operator()(Value x) const { return apply(x, parameters[0], parameters[1]); }

  std::string_view name;
  Value (*apply)(Value x, double first, double second) = nullptr;
  size_t count = 0;
  std::array<double, 2> parameters{};
};

}  // namespace tempra::onnx
