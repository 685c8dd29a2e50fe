#include "onnx/indexing.h"

#include <algorithm>

namespace tempra::onnx {

Value checked(Value index, const Dim& size) {
  return map(Opcode::wrap_index, {index.cast(DType::int64), index.number(size)});
}

Value clamped(Value index, const Dim& size) {
  if (is_float(index.dtype())) index = minimum(where(0 < index, index, 0), 0x1p40);
  return maximum(minimum(index.cast(DType::int64), index.number(size - 1)), 0);
}

Value inside(Value position, const Dim& size) {
  return map(Opcode::bit_and, {0 <= position, position <= number_like(position, size - 1)});
}

Value number_like(Value like, const Dim& size) { return like.number(size).cast(like.dtype()); }

Value count_to(Value like, const Dim& count, int64_t trailing) {
  return like.with(like.builder->iota(Shape{count} + Shape(trailing, 1), 0)).cast(like.dtype());
}

Value with_trailing(Value x, int64_t count) { return x.reshape(x.shape() + Shape(count, 1)); }

Value pick(Value x, int64_t axis, const Dim& place) {
  axis = x.axis(axis);
  return x.narrow(axis, place, 1).reshape(x.dims(0, axis) + x.dims(axis + 1, x.rank()));
}

Value take_along(Value x, Value indices) {
  Shape leading = x.dims(0, x.rank() - 1);
  Value rows = count_to(indices, product(leading)).reshape(leading + Shape{1});
  return x.reshape({x.size()}).gather(rows * x.number(x.dim(-1)) + indices, 0);
}

Value nonzero_places(Value x) {
  FoldingBuilder& b = *x.builder;
  Dim size = x.size();
  Value chosen = x.reshape({size}).cast(DType::boolean);
  Value ones = chosen.cast(DType::int64);
  Value sums = x.with(b.prefix_scan(ones.id, 0));
  auto known = b.known(ones.reduce(Reduction::sum, {0}).id);
  int64_t most = std::min(size.upper(), Dim::kUnbounded);
  int64_t typical = std::clamp<int64_t>(size.evaluate(b.symbols().typical()), 0, most);
  Value total = sums.pad(sums.like(0), {1}, {0}).narrow(0, size, 1);
  Dim count = known ? (*known)[0] : b.bind(total.id, {"", 0, typical, most})[0];
  // The elements that are not chosen all go to one spare row at the end.
  Value rows = where(chosen, sums - 1, x.number(count));
  Value empty = x.number(0).broadcast({count + 1});
  return x.with(b.scatter(empty.id, rows.id, ones.positions(0).id, Reduction::none))
      .narrow(0, 0, count);
}

Value cubic_weight(Value distance, double a) {
  Value d = distance.map(Opcode::abs);
  Value near = (d * (a + 2) - (a + 3)) * d * d + 1;
  Value far = (d - 1) * (d - 2) * (d - 2) * a;
  return where(d < 1, near, where(d < 2, far, 0));
}

std::vector<Value> iterate(const Dim& trips, std::vector<Value> state, const Step& step) {
  // A loop stops for the host on each trip, which a few copies of its body save.
  constexpr int64_t kMostUnrolled = 8;
  Value any = state.at(0);
  if (trips.is_constant() && trips.value() <= kMostUnrolled) {
    for (int64_t i = 0; i < trips.value(); ++i) state = step(any.number(i), std::move(state));
    return state;
  }
  FoldingBuilder body(any.builder->graph().symbols);
  body.set_origins(any.builder->origins());
  ir::Node loop{ir::Op::while_};
  loop.inputs = {(0 < any.number(trips)).id};
  state.insert(state.begin(), any.number(0));
  std::vector<ir::Type> types;
  for (Value& value : state) {
    loop.inputs.push_back(value.id);
    value = {&body, body.input(types.emplace_back(any.builder->type(value.id)))};
  }
  Value next = state[0] + 1;
  body.output((next < next.number(trips)).id);
  body.output(next.id);
  for (Value value : step(state[0], {state.begin() + 1, state.end()})) body.output(value.id);
  loop.set("body", std::make_shared<const ir::Graph>(std::move(body).finish()));
  loop.set("carried", std::ssize(state));
  std::vector<ir::ValueId> results = any.builder->add(std::move(loop), types);
  state.clear();
  for (size_t i = 1; i < results.size(); ++i) state.push_back(any.with(results[i]));
  return state;
}

}  // namespace tempra::onnx
