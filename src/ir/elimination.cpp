#include "ir/elimination.h"

#include <array>
#include <cmath>

namespace tempra::ir {
namespace {

/// The matrices [batch, n, columns], and for each its determinant and its least pivot so far.
using State = std::array<ValueId, 3>;

/// Clears column `k`, an int64 [1], and takes its pivot into the determinants.
State eliminate(Builder& b, ValueId k, const State& state) {
  auto [a, determinants, least] = state;
  Shape shape = b.shape(a);
  auto number = [&](double value) { return b.scalar(b.dtype(state[0]), value); };
  auto where_equal = [&](ValueId x, ValueId y, ValueId then, ValueId otherwise) {
    return b.map(Opcode::select, {b.map(Opcode::equal, {x, y}), then, otherwise});
  };
  ValueId row = b.iota({1, shape[1], 1}, 1);
  ValueId sizes = b.map(Opcode::select, {b.map(Opcode::less, {row, k}), number(-1),
                                         b.map(Opcode::abs, {b.gather(a, k, 2)})});
  ValueId best = b.reduce(sizes, Reduction::argmax, {1});
  ValueId first_row = b.map(Opcode::mul, {b.iota({shape[0], 1}, 0), b.dims({shape[1]}, {})});
  ValueId place = b.map(Opcode::add, {first_row, b.reshape(best, {shape[0], 1})});
  ValueId chosen = b.gather(b.reshape(a, {shape[0] * shape[1], shape[2]}), place, 0);
  ValueId pivot = b.gather(chosen, k, 2);
  // With no pivot the determinant is 0, and must not become NaN in the later steps.
  ValueId scaled = b.map(Opcode::div, {chosen, where_equal(pivot, number(0), number(1), pivot)});
  a = where_equal(row, best, b.gather(a, k, 1), a);
  ValueId cleared = b.map(Opcode::sub, {a, b.map(Opcode::mul, {b.gather(a, k, 2), scaled})});
  return {
      where_equal(row, k, scaled, cleared),
      b.map(Opcode::mul, {determinants, where_equal(best, k, pivot, b.map(Opcode::neg, {pivot}))}),
      b.map(Opcode::min, {least, b.map(Opcode::abs, {pivot})})};
}

State eliminate_all(Builder& b, ValueId a) {
  // A loop stops for the host on each trip, which a few copies of its body save.
  constexpr int64_t kMostUnrolled = 8;
  Dim n = b.shape(a)[1];
  ValueId ones = b.broadcast(b.scalar(b.dtype(a), 1), {b.shape(a)[0], 1, 1});
  State state = {a, ones, ones};
  if (n.is_constant() && n.value() <= kMostUnrolled) {
    for (int64_t k = 0; k < n.value(); ++k) state = eliminate(b, b.dims({k}, {1}), state);
    return state;
  }
  Node loop{Op::while_};
  // A loop's operands lie in memory, so they cannot be constants that the model lacks as weights.
  auto yes = [](Builder& in) {
    return in.map(Opcode::less, {in.iota({1}, 0), in.scalar(DType::int64, 1)});
  };
  loop.inputs = {yes(b), b.iota({1}, 0), a, ones, ones};
  Builder body(b.graph().symbols);
  body.set_origins(b.origins());
  std::vector<Type> types;
  std::vector<ValueId> carried;
  for (size_t i = 1; i < loop.inputs.size(); ++i)
    carried.push_back(body.input(types.emplace_back(b.type(loop.inputs[i]))));
  body.output(yes(body));
  body.output(body.map(Opcode::add, {carried[0], body.scalar(DType::int64, 1)}));
  for (ValueId next : eliminate(body, carried[0], {carried[1], carried[2], carried[3]}))
    body.output(next);
  loop.set("body", std::make_shared<const Graph>(std::move(body).finish()));
  loop.set("carried", std::ssize(carried));
  loop.set("trips", Shape{n});
  std::vector<ValueId> results = b.add(std::move(loop), types);
  return {results[1], results[2], results[3]};
}

}  // namespace

ValueId spell_determinant(Builder& b, ValueId matrices) {
  return b.reshape(eliminate_all(b, matrices)[1], {b.shape(matrices)[0]});
}

ValueId spell_inverse(Builder& b, ValueId matrices) {
  Shape shape = b.shape(matrices);
  DType dtype = b.dtype(matrices);
  Dim n = shape[1];
  ValueId identity =
      b.cast(b.map(Opcode::equal, {b.iota({1, n, 1}, 1), b.iota({1, 1, n}, 2)}), dtype);
  State done = eliminate_all(b, b.concat({matrices, b.broadcast(identity, shape)}, 2));
  ValueId exists = b.map(Opcode::less, {b.scalar(dtype, 0), done[2]});
  return b.map(Opcode::select, {exists, b.narrow(done[0], 2, n, n), b.scalar(dtype, NAN)});
}

}  // namespace tempra::ir
