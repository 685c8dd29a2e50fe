// Determinants and inverses, by Gauss-Jordan elimination with row pivots on a whole batch at once.
#include <cmath>

#include "onnx/indexing.h"

namespace tempra::onnx {
namespace {

/// Clears column `k` of matrices [batch, n, columns], and takes its pivot into their determinants.
std::vector<Value> eliminate(Value k, const std::vector<Value>& state) {
  Value a = state[0];
  k = k.reshape({1});
  Value row = a.positions(1);
  Value best = where(row < k, -1, a.gather(k, 2).map(Opcode::abs)).reduce(Reduction::argmax, {1});
  Value place = count_to(k, a.dim(0), 1) * k.number(a.dim(1)) + pick(best, 2, 0);
  Value chosen = a.reshape({a.dim(0) * a.dim(1), a.dim(2)}).gather(place, 0);
  Value pivot = chosen.gather(k, 2);
  // With no pivot the determinant is 0, and must not become NaN in the later steps.
  Value scaled = chosen / where(map(Opcode::equal, {pivot, 0}), 1, pivot);
  a = where(map(Opcode::equal, {row, best}), a.gather(k, 1), a);
  a = where(map(Opcode::equal, {row, k}), scaled, a - a.gather(k, 2) * scaled);
  return {a, state[1] * where(map(Opcode::equal, {best, k}), pivot, pivot.map(Opcode::neg)),
          minimum(state[2], pivot.map(Opcode::abs))};
}

struct Eliminated {
  Value matrices;
  Value determinants;
  Value least_pivots;
};

Eliminated eliminate_all(Value a) {
  Shape each = {a.dim(0), 1, 1};
  Value ones = a.like(1).broadcast(each);
  std::vector<Value> state = iterate(a.dim(1), {a, ones, ones}, eliminate);
  return {state[0], state[1], state[2]};
}

Value square_matrices(Value x) {
  expect(x.rank() >= 2 && is_float(x.dtype()), "matrices of floats");
  Shape batch = x.dims(0, x.rank() - 2);
  Shape square(2, x.dim(-1).is_constant() ? x.dim(-1) : x.dim(-2));
  return x.expect(batch + square).wide().reshape(Shape{product(batch)} + square);
}

Results determinant(Call& c) {
  Value determinants = eliminate_all(square_matrices(c[0])).determinants;
  return determinants.reshape(c[0].dims(0, c[0].rank() - 2)).cast(c[0].dtype());
}

Results inverse(Call& c) {
  Value a = square_matrices(c[0]);
  Dim n = a.dim(1);
  Value identity = map(Opcode::equal, {a.positions(1), a.positions(2)}).cast(a.dtype());
  Eliminated done = eliminate_all(concat({a, identity.broadcast(a.shape())}, 2));
  Value y = where(0 < done.least_pivots, done.matrices.narrow(2, n, n), NAN);
  return y.reshape(c[0].shape()).cast(c[0].dtype());
}

constexpr Lowering kOperators[] = {{"Det", determinant}, {"com.microsoft.Inverse", inverse}};

}  // namespace

std::span<const Lowering> elimination_operators() { return kOperators; }

}  // namespace tempra::onnx
