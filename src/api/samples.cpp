#include "base/random.h"
#include "tempra/tempra.hpp"

namespace tempra {
namespace {

Tensor sample(const TensorInfo& input, uint64_t seed) {
  std::vector<int64_t> shape(input.ranked ? 0 : 1, 2);
  for (const DimInfo& dim : input.shape) shape.push_back(dim.opt);
  Tensor tensor(input.dtype, shape);
  if (input.dtype != DType::string) {
    fill_random(tensor, seed);
    return tensor;
  }
  // Digits, since they also pass as numbers.
  for (int64_t i = 0; i < tensor.size(); ++i) {
    tensor.data<std::string>()[i] = std::to_string((seed + i) % 10);
  }
  return tensor;
}

}  // namespace

TensorMap sample_inputs(const std::vector<TensorInfo>& inputs, uint64_t seed) {
  TensorMap tensors;
  for (const TensorInfo& input : inputs) {
    if (input.optional) continue;  // A fed initializer may be a shape, which no sample would fit.
    uint64_t own = seed * inputs.size() + tensors.size();
    Tensor tensor = sample(input, own);
    if (input.sequence) tensor = Tensor::sequence(input.dtype, {tensor, sample(input, ~own)});
    tensors.emplace(input.name, tensor);
  }
  return tensors;
}

}  // namespace tempra
