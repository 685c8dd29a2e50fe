// Copies of tensors between any two devices.
#pragma once

#include <span>

#include "tempra/tensor.hpp"

namespace tempra::device {

/// As tempra::copy.
void transfer(const Tensor& to, const Tensor& from, std::span<const int64_t> to_strides = {},
              std::span<const int64_t> from_strides = {});
/// A copy of an array of numbers.
Tensor copy_array(const Tensor& tensor, const tempra::Device& device,
                  std::span<const int64_t> strides = {});

}  // namespace tempra::device
