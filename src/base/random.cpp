#include "base/random.h"

#include "base/dtype.h"

namespace tempra {

void fill_random(const Tensor& tensor, uint64_t seed) {
  // Knuth's 64-bit congruential generator: the same on every platform, and fast enough for the
  // gigabytes that tuning fills.
  uint64_t state = (seed + 1) * 0x9e3779b97f4a7c15u;
  auto next = [&] {
    state = state * 6364136223846793005u + 1442695040888963407u;
    return static_cast<float>(static_cast<int32_t>(state >> 40)) * 0x1p-23f - 1.0f;
  };
  int64_t size = tensor.size();
  if (tensor.dtype() == DType::float32) {
    for (int64_t i = 0; i < size; ++i) tensor.data<float>()[i] = next();
  } else if (tensor.dtype() == DType::float16) {
    for (int64_t i = 0; i < size; ++i) tensor.data<uint16_t>()[i] = to_float16(next());
  } else if (is_float(tensor.dtype())) {
    for (int64_t i = 0; i < size; ++i) set_double(tensor, i, next());
  } else {
    for (int64_t i = 0; i < size; ++i) set_integer(tensor, i, next() >= -0.5f);
  }
}

}  // namespace tempra
