// If, Loop and Scan.
#include <algorithm>
#include <functional>

#include "onnx/call.h"
#include "onnx/scope.h"

namespace tempra::onnx {
namespace {

using ir::Type;
using ir::ValueId;
using Values = std::vector<Value>;

ir::GraphPtr finish(FoldingBuilder& builder, const Values& outputs) {
  for (const Value& output : outputs) builder.output(output.id);
  return std::make_shared<const ir::Graph>(std::move(builder).finish());
}

Results add_node(Call& c, ir::Node node, const std::vector<Type>& types) {
  Results results;
  for (ValueId id : c.builder.add(std::move(node), types)) results.push_back(c.value(id));
  return results;
}

/// Whether `size` means something outside a subgraph whose own symbols start at `first`.
bool is_outer(const Dim& size, size_t first) {
  std::set<int> ids;
  size.collect_symbols(ids);
  return ids.empty() || static_cast<size_t>(*ids.rbegin()) < first;
}

/// A new symbol that can take the value of either size.
Dim either(ir::Symbols& symbols, const Dim& a, const Dim& b) {
  int64_t lower = std::max<int64_t>(std::min(a.lower(), b.lower()), 0);
  int64_t upper = std::min(std::max(a.upper(), b.upper()), Dim::kUnbounded);
  return symbols.add(
      {"", lower, std::max(lower, std::min(a.evaluate(symbols.typical()), upper)), upper});
}

Results branch(Call& c) {
  Value condition = c[0].reshape({});
  const GraphProto* graphs[] = {&c.graph("then_branch"), &c.graph("else_branch")};
  if (auto known = c.builder.graph().scalar(condition.id)) {
    return Scope(c.scope, *graphs[*known != 0 ? 0 : 1], c.builder).run();
  }
  std::set<std::string_view> names;
  for (const GraphProto* graph : graphs) collect_outer_names(*graph, names);
  ir::Symbols& symbols = c.builder.symbols();
  size_t first_symbol = symbols.table.size();
  ir::Node node{ir::Op::if_};
  for (size_t i = 0; i < 2; ++i) {
    FoldingBuilder builder(c.builder.graph().symbols);
    builder.set_origins(c.builder.origins());
    Scope scope(c.scope, *graphs[i], builder);
    node.inputs = scope.capture(names);
    node.set(i == 0 ? "then" : "else", finish(builder, scope.run()));
  }
  node.inputs.insert(node.inputs.begin(), condition.id);
  const ir::Graph& yes = node.graph("then");
  const ir::Graph& no = node.graph("else");
  expect(yes.outputs.size() == no.outputs.size(), "branches with as many outputs as each other");
  std::vector<Type> types;
  for (size_t i = 0; i < yes.outputs.size(); ++i) {
    Type& type = types.emplace_back(yes.type(yes.outputs[i]));
    const Shape& other = no.shape(no.outputs[i]);
    if (other.size() != type.shape.size()) unsupported("a result whose rank depends on the branch");
    for (size_t axis = 0; axis < other.size(); ++axis) {
      Dim& size = type.shape[axis];
      if (size != other[axis] || !is_outer(size, first_symbol))
        size = either(symbols, size, other[axis]);
    }
  }
  return add_node(c, node, types);
}

/// What Loop and Scan have in common, as a while node that also carries the trip's number.
class LoopBuilder {
 public:
  /// Gives the body's condition, if any, and then its carried and scanned outputs.
  using Step = std::function<std::pair<std::optional<Value>, Values>(
      Scope& body, Value trip, const Values& carried, const Values& passed)>;

  /// `passed` are further values that each step needs.
  LoopBuilder(Call& c, std::optional<Value> trips, Values initial, Values passed)
      : c_(c), trips_(trips), initial_(std::move(initial)), passed_(std::move(passed)) {
    for (const Value& value : initial_) carried_.push_back(c.builder.type(value.id));
  }

  Results build(Value condition, const Step& step) {
    ir::Symbols& symbols = c_.builder.symbols();
    first_symbol_ = symbols.table.size();
    // A size that the body changes becomes a symbol, which may change others in the next try.
    ir::Node node = try_body(step);
    while (loosen(node.graph("body"))) node = try_body(step);
    const ir::Graph& body = node.graph("body");
    std::vector<Type> types = {{DType::int64, {}}};
    types.insert(types.end(), carried_.begin(), carried_.end());
    bool counted = counted_ && c_.builder.graph().scalar(condition.id) == 1;
    Dim count = trip_count(counted);
    for (size_t i = types.size() + 1; i < body.outputs.size(); ++i) {
      types.push_back({body.dtype(body.outputs[i]), Shape{count} + body.shape(body.outputs[i])});
    }
    for (size_t i = 1; i < types.size(); ++i) {
      for (size_t axis = i <= carried_.size() ? 0 : 1; axis < types[i].shape.size(); ++axis) {
        Dim& size = types[i].shape[axis];
        if (!is_outer(size, first_symbol_)) size = either(symbols, size, 0);
      }
    }
    if (trips_) condition = map(Opcode::bit_and, {condition, 0 < *trips_});
    node.inputs.insert(node.inputs.begin(), condition.id);
    Results results = add_node(c_, node, types);
    results.erase(results.begin());
    return results;
  }

 private:
  ir::Node try_body(const Step& step) {
    FoldingBuilder builder(c_.builder.graph().symbols);
    builder.set_origins(c_.builder.origins());
    ir::Node node{ir::Op::while_};
    auto input = [&](Value outer, const Type& type) {
      node.inputs.push_back(outer.id);
      return Value{&builder, builder.input(type)};
    };
    auto pass = [&](Value outer) { return input(outer, c_.builder.type(outer.id)); };
    Value trip = pass(c_.value(c_.builder.scalar(DType::int64, 0)));
    Values carried, passed;
    for (size_t i = 0; i < initial_.size(); ++i) carried.push_back(input(initial_[i], carried_[i]));
    for (const Value& value : passed_) passed.push_back(pass(value));
    Value going = trips_ ? trip + 1 < pass(*trips_) : trip.with(builder.scalar(DType::boolean, 1));
    std::set<std::string_view> names;
    collect_outer_names(c_.graph("body"), names);
    Scope scope(c_.scope, c_.graph("body"), builder);
    for (ValueId captured : scope.capture(names)) node.inputs.push_back(captured);
    auto [condition, outputs] = step(scope, trip, carried, passed);
    expect(outputs.size() >= carried.size(), "a body that gives each carried value");
    counted_ = !condition || builder.graph().scalar(condition->id) == 1;
    if (!counted_) going = map(Opcode::bit_and, {going, condition->reshape({})});
    expect(trips_ || !counted_, "a trip count or a condition that can end the loop");
    outputs.insert(outputs.begin(), {going, trip + 1});
    node.set("body", finish(builder, outputs));
    node.set("carried", std::ssize(carried) + 1);
    return node;
  }

  bool loosen(const ir::Graph& body) {
    bool changed = false;
    for (size_t i = 0; i < carried_.size(); ++i) {
      const Shape& next = body.shape(body.outputs[i + 2]);
      if (next.size() != carried_[i].shape.size()) unsupported("a carried value that changes rank");
      for (size_t axis = 0; axis < next.size(); ++axis) {
        Dim& size = carried_[i].shape[axis];
        if (size == next[axis] || !is_outer(size, first_symbol_)) continue;
        ir::Symbols& symbols = c_.builder.symbols();
        size = symbols.add({"", 0, std::max<int64_t>(size.evaluate(symbols.typical()), 1)});
        changed = true;
      }
    }
    return changed;
  }

  Dim trip_count(bool counted) const {
    auto known = trips_ ? c_.builder.known(trips_->id) : std::nullopt;
    if (known && counted) return max((*known)[0], 0);
    int64_t most =
        known ? std::clamp<int64_t>((*known)[0].upper(), 1, Dim::kUnbounded) : Dim::kUnbounded;
    return c_.builder.symbols().add({"", 0, 1, most});
  }

  Call& c_;
  std::optional<Value> trips_;
  Values initial_;
  Values passed_;
  std::vector<Type> carried_;
  size_t first_symbol_ = 0;
  bool counted_ = false;  ///< Whether only the trip count ends the loop.
};

Values run_body(Scope& scope, const GraphProto& body, const Values& arguments) {
  expect(body.inputs.size() == arguments.size(), "a body with an input for each value given to it");
  for (size_t i = 0; i < arguments.size(); ++i) scope.define(body.inputs[i].name, arguments[i]);
  return scope.run();
}

Results loop(Call& c) {
  const GraphProto& body = c.graph("body");
  expect(body.inputs.size() >= 2 && !body.outputs.empty(),
         "a body with a trip number and condition");
  Values initial;
  for (size_t i = 2; i < body.inputs.size(); ++i) initial.push_back(c[i]);
  auto trips = c.has(0) ? std::optional(c[0].reshape({})) : std::nullopt;
  Value first = c.has(1) ? c[1].reshape({}) : c.value(c.builder.scalar(DType::boolean, 1));
  auto step = [&](Scope& scope, Value trip, const Values& carried, const Values&) {
    Values arguments = {trip, trip.with(scope.builder().scalar(DType::boolean, 1))};
    for (size_t i = 0; i < 2; ++i) {
      const auto& declared = body.inputs[i].shape;
      if (declared) arguments[i] = arguments[i].reshape(Shape(declared->size(), 1));
    }
    arguments.insert(arguments.end(), carried.begin(), carried.end());
    Values outputs = run_body(scope, body, arguments);
    // With a trip count and no condition, ONNX says that the body's condition is ignored.
    auto condition = c.has(1) || !trips ? std::optional(outputs[0]) : std::nullopt;
    return std::pair(condition, Values(outputs.begin() + 1, outputs.end()));
  };
  return LoopBuilder(c, trips, initial, {}).build(first, step);
}

Results scan(Call& c) {
  if (c.opset < 9) unsupported("Scan before opset 9");
  Values states = c.inputs();
  int64_t count = c.integer("num_scan_inputs");
  expect(count > 0 && count <= std::ssize(states), "as many inputs as num_scan_inputs");
  Values scanned(states.end() - count, states.end());
  states.resize(states.size() - count);
  auto setting = [&](std::string_view name, size_t i) {
    Ints values = c.ints(name, Ints());
    return values.empty() ? 0 : values.at(i);
  };
  for (size_t i = 0; i < scanned.size(); ++i) {
    Value x = scanned[i].move_axis(setting("scan_input_axes", i), 0);
    if (i > 0) x = x.expect(Shape{scanned[0].dim(0)} + x.dims(1, x.rank()));
    scanned[i] = setting("scan_input_directions", i) != 0 ? x.flip(0) : x;
  }
  auto step = [&](Scope& scope, Value trip, Values arguments, const Values& passed) {
    for (const Value& x : passed) arguments.push_back(x.gather(trip, 0));
    return std::pair(std::optional<Value>(), run_body(scope, c.graph("body"), arguments));
  };
  Results results = LoopBuilder(c, scanned[0].number(scanned[0].dim(0)), states, scanned)
                        .build(c.value(c.builder.scalar(DType::boolean, 1)), step);
  for (size_t i = 0; states.size() + i < results.size(); ++i) {
    Value& y = results[states.size() + i];
    if (setting("scan_output_directions", i) != 0) y = y.flip(0);
    y = y.move_axis(0, setting("scan_output_axes", i));
  }
  return results;
}

constexpr Lowering kOperators[] = {{"If", branch}, {"Loop", loop}, {"Scan", scan}};

}  // namespace

std::span<const Lowering> control_operators() { return kOperators; }

}  // namespace tempra::onnx
