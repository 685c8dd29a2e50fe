// Inputs for the examples, and their report.
#pragma once

#include <algorithm>
#include <cmath>
#include <iostream>

#include "tempra/tempra.hpp"

/// Runs on ones, with 4 for each size that varies, and prints a checksum of the first output.
inline void run_on_ones(const tempra::Engine& engine) {
  tempra::TensorMap inputs;
  for (const tempra::TensorInfo& info : engine.inputs()) {
    std::vector<int64_t> shape;
    for (const tempra::DimInfo& dim : info.shape) shape.push_back(dim.max == dim.min ? dim.min : 4);
    const bool tokens = info.dtype == tempra::DType::int64;
    const tempra::Tensor tensor(tokens ? info.dtype : tempra::DType::float32, shape);
    if (tokens) std::fill_n(tensor.data<int64_t>(), tensor.size(), 1);
    if (!tokens) std::fill_n(tensor.data<float>(), tensor.size(), 1.0F);
    inputs.emplace(info.name, tensor);
  }
  const tempra::Tensor output = engine.run(inputs).at(engine.outputs()[0].name);
  if (output.dtype() != tempra::DType::float32) return;
  double sum = 0;
  for (int64_t i = 0; i < output.size(); ++i) sum += std::abs(output.data<float>()[i]) * (i % 3);
  std::cout << sum << '\n';
}
