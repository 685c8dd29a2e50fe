// Operators whose data decides which elements they read.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/error.h"
#include "reference/operators.h"

namespace tempra::reference {
namespace {

template <typename T>
std::vector<T> elements(const Tensor& tensor) {
  return load_range<T>(tensor, 0, tensor.size());
}

template <typename T>
bool overlaps(const double* a, const double* b, T threshold) {
  auto side = [](double low, double high) { return static_cast<T>(high) - static_cast<T>(low); };
  T height = side(std::max(a[0], b[0]), std::min(a[2], b[2]));
  T width = side(std::max(a[1], b[1]), std::min(a[3], b[3]));
  if (!(height > 0 && width > 0)) return false;
  T areas = side(a[0], a[2]) * side(a[1], a[3]) + side(b[0], b[2]) * side(b[1], b[3]);
  return height * width / (areas - height * width) > threshold;
}

/// The places in `taps` of one list's.
Ints listed(const Ints& taps, int64_t list, int64_t length) {
  Ints places;
  for (int64_t i = list * length; i < (list + 1) * length && taps[i] >= 0; ++i) places.push_back(i);
  return places;
}

}  // namespace

void sort(const Call& call) {
  int64_t length = call.inputs[0].shape().back();
  int64_t count = call.result.shape().back();
  if (count > length) fail(ErrorCode::invalid_argument, "cannot take {} of {}", count, length);
  bool descending = call.node.integer("descending") != 0;
  with_wide(call.inputs[0].dtype(), [&]<typename T>(T) {
    auto less = [](T a, T b) { return a < b || (std::isnan(b) && !std::isnan(a)); };
    for (int64_t row = 0; row < call.result.size() / count; ++row) {
      std::vector<T> x = load_range<T>(call.inputs[0], row * length, length);
      Ints order(length);
      std::iota(order.begin(), order.end(), 0);
      std::stable_sort(order.begin(), order.end(), [&](int64_t a, int64_t b) {
        return descending ? less(x[b], x[a]) : less(x[a], x[b]);
      });
      store(order.data(), count, call.result, row * count);
    }
  });
}

void suppress(const Call& call) {
  int64_t length = call.inputs[0].shape()[1];
  int64_t count = call.result.shape()[1];
  Ints lengths = elements<int64_t>(call.inputs[1]);
  double threshold = elements<double>(call.inputs[2])[0];
  // Rounding decides where a ratio is the threshold itself, so this works in the boxes' own type.
  bool doubles = call.inputs[0].dtype() == DType::float64;
  for (int64_t row = 0; row < std::ssize(lengths); ++row) {
    auto boxes = load_range<double>(call.inputs[0], row * length * 4, length * 4);
    Ints kept;
    for (int64_t i = 0; i < std::min(lengths[row], length) && std::ssize(kept) < count; ++i) {
      auto hides = [&](int64_t j) {
        return doubles ? overlaps(&boxes[i * 4], &boxes[j * 4], threshold)
                       : overlaps(&boxes[i * 4], &boxes[j * 4], static_cast<float>(threshold));
      };
      if (std::none_of(kept.begin(), kept.end(), hides)) kept.push_back(i);
    }
    kept.resize(count, -1);
    store(kept.data(), count, call.result, row * count);
  }
}

void resample(const Call& call) {
  const Ints& shape = call.result.shape();
  int64_t width = shape[3];
  int64_t rows = call.inputs[0].shape()[0];
  auto table = elements<double>(call.inputs[0]);
  Ints down = elements<int64_t>(call.inputs[1]);
  Ints across = elements<int64_t>(call.inputs[2]);
  auto down_weights = elements<double>(call.inputs[3]);
  auto across_weights = elements<double>(call.inputs[4]);
  bool sums = call.node.reduction() == ir::Reduction::sum;
  for (int64_t cell = 0; cell < call.result.size() / width; ++cell) {
    int64_t column = cell / shape[2] / shape[1] * shape[2] + cell % shape[2];
    std::vector<double> totals(width);
    bool first = true;
    for (int64_t i : listed(down, cell / shape[2], call.inputs[1].shape()[2])) {
      for (int64_t j : listed(across, column, call.inputs[2].shape()[2])) {
        int64_t row = wrap_index(wrap_index(down[i], rows) + wrap_index(across[j], rows), rows);
        for (int64_t c = 0; c < width; ++c) {
          double term = down_weights[i] * across_weights[j] * table[row * width + c];
          if (sums) {
            totals[c] += term;
          } else if (first || term > totals[c] || std::isnan(term)) {
            totals[c] = term;
          }
        }
        first = false;
      }
    }
    store(totals.data(), width, call.result, cell * width);
  }
}

}  // namespace tempra::reference
