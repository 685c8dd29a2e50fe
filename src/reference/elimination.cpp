// Gauss-Jordan elimination with row pivots, in float64.
#include <cmath>

#include "base/dtype.h"
#include "reference/operators.h"

namespace tempra::reference {
namespace {

struct Eliminated {
  std::vector<std::vector<double>> rows;  // The identity, and to its right the inverse.
  double determinant = 1;
  bool singular = false;
};

Eliminated eliminate(const Tensor& matrices, int64_t index) {
  int64_t n = matrices.shape()[1];
  Eliminated done{std::vector(n, std::vector<double>(2 * n))};
  auto& rows = done.rows;
  for (int64_t i = 0; i < n; ++i) {
    load(matrices, (index * n + i) * n, 1, n, rows[i].data());
    rows[i][n + i] = 1;
  }
  for (int64_t k = 0; k < n; ++k) {
    int64_t best = k;
    for (int64_t i = k; i < n; ++i) {
      if (std::isnan(rows[i][k]) || std::fabs(rows[i][k]) > std::fabs(rows[best][k])) best = i;
    }
    std::swap(rows[k], rows[best]);
    double pivot = rows[k][k];
    done.determinant *= best == k ? pivot : -pivot;
    done.singular = done.singular || !(std::fabs(pivot) > 0);
    if (pivot == 0) continue;
    for (double& element : rows[k]) element /= pivot;
    for (int64_t i = 0; i < n; ++i) {
      double factor = rows[i][k];
      for (int64_t j = 0; i != k && j < 2 * n; ++j) rows[i][j] -= factor * rows[k][j];
    }
  }
  return done;
}

}  // namespace

void determinant(const Call& call) {
  for (int64_t i = 0; i < call.result.size(); ++i)
    set_double(call.result, i, eliminate(call.inputs[0], i).determinant);
}

void inverse(const Call& call) {
  int64_t n = call.result.shape()[1];
  for (int64_t index = 0; index < call.result.shape()[0]; ++index) {
    Eliminated done = eliminate(call.inputs[0], index);
    for (int64_t i = 0; i < n * n; ++i) {
      set_double(call.result, index * n * n + i, done.singular ? NAN : done.rows[i / n][n + i % n]);
    }
  }
}

}  // namespace tempra::reference
