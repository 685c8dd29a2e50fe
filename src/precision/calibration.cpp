#include "precision/calibration.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/dtype.h"
#include "ir/builder.h"

namespace tempra::precision {
namespace {

using ir::Opcode;
using ir::Reduction;
using ir::ValueId;

/// In float32, with zero for what is not finite.
ValueId finite_part(ir::Builder& b, ValueId x) {
  x = b.cast(x, DType::float32);
  ValueId finite =
      b.map(Opcode::less, {b.map(Opcode::abs, {x}), b.scalar(DType::float32, INFINITY)});
  return b.map(Opcode::select, {finite, x, b.scalar(DType::float32, 0)});
}

/// Over all axes but `kept`.
ValueId reduce(ir::Builder& b, ValueId x, Reduction reduction, int64_t kept = -1) {
  ir::Ints axes(b.rank(x));
  std::iota(axes.begin(), axes.end(), 0);
  std::erase(axes, kept);
  return axes.empty() ? x : b.reduce(x, reduction, axes);
}

}  // namespace

std::vector<ValueId> find_measured(const ir::Graph& graph) {
  std::vector<ValueId> values = graph.inputs;
  for (const ir::Node& node : graph.nodes) {
    if (ir::is_view(node.op) || node.op == ir::Op::constant || node.op == ir::Op::unpack) continue;
    values.insert(values.end(), node.outputs.begin(), node.outputs.end());
  }
  std::erase_if(values, [&](ValueId value) { return !is_float(graph.dtype(value)); });
  return values;
}

std::vector<ir::NodeId> find_products(const ir::Graph& graph) {
  std::vector<ir::NodeId> products;
  for (ir::NodeId id = 0; id < std::ssize(graph.nodes); ++id) {
    const ir::Node& node = graph.nodes[id];
    if (passes::is_weighted_product(graph, node) &&
        passes::obstacle_to_quantizing(graph, node).empty()) {
      products.push_back(id);
    }
  }
  return products;
}

Probe::Probe(const ir::Graph& graph) {
  ir::Builder b(graph.symbols);
  std::vector<ValueId> mapped(graph.values.size(), -1);
  size_t count = 0;
  auto give = [&](ValueId value) {
    b.output(value, std::to_string(count));
    return count++;
  };
  for (ValueId value : find_measured(graph)) values_[value];
  for (ir::NodeId product : find_products(graph)) operands_[product];
  // Right after its node, so that no value lives longer than it would have.
  auto define = [&](ValueId value, ValueId copy) {
    mapped[value] = copy;
    if (!values_.contains(value)) return;
    ValueId sizes = b.map(Opcode::abs, {finite_part(b, copy)});
    values_[value].first = give(reduce(b, sizes, Reduction::max));
  };
  for (size_t i = 0; i < graph.inputs.size(); ++i)
    mapped[graph.inputs[i]] = b.input(graph.type(graph.inputs[i]), graph.input_names[i]);
  for (ValueId input : graph.inputs) define(input, mapped[input]);
  std::map<std::pair<ValueId, ir::Op>, size_t> seen;
  for (ir::NodeId id = 0; id < std::ssize(graph.nodes); ++id) {
    const ir::Node& node = graph.nodes[id];
    b.set_origins(node.origins);
    std::vector<ValueId> inputs;
    for (ValueId input : node.inputs) inputs.push_back(mapped[input]);
    if (operands_.contains(id)) {
      auto [place, is_new] = seen.try_emplace({inputs[0], node.op}, count);
      operands_[id].output = place->second;
      if (is_new) {
        ValueId x = inputs[0];
        int64_t axis = node.op == ir::Op::conv ? 1 : b.rank(x) - 1;
        give(reduce(b, b.map(Opcode::abs, {finite_part(b, x)}), Reduction::max, axis));
        ValueId finite = finite_part(b, x);
        give(reduce(b, b.map(Opcode::mul, {finite, finite}), Reduction::sum, axis));
        give(reduce(b, finite_part(b, x), Reduction::min));
        give(b.dims({b.type(x).size()}, {}));
      }
    }
    std::vector<ValueId> results = b.copy(graph, node, inputs);
    for (size_t i = 0; i < results.size(); ++i) define(node.outputs[i], results[i]);
  }
  if (count == 0) give(mapped[graph.outputs[0]]);
  graph_ = std::move(b).finish();
}

void Probe::add(const TensorMap& outputs) {
  auto output = [&](size_t index) -> const Tensor& { return outputs.at(std::to_string(index)); };
  for (auto& [value, known] : values_)
    known.second = std::max(known.second, get_double(output(known.first), 0));
  for (auto& [node, operand] : operands_) {
    int64_t channels = output(operand.output).size();
    operand.largest.resize(channels);
    operand.squares.resize(channels);
    for (int64_t i = 0; i < channels; ++i) {
      operand.largest[i] = std::max(operand.largest[i], get_double(output(operand.output), i));
      operand.squares[i] += get_double(output(operand.output + 1), i);
    }
    operand.negative = operand.negative || get_double(output(operand.output + 2), 0) < 0;
    operand.count += get_double(output(operand.output + 3), 0) / static_cast<double>(channels);
  }
}

Calibration Probe::result() const {
  Calibration calibration;
  for (const auto& [value, known] : values_) calibration.largest[value] = known.second;
  for (const auto& [node, operand] : operands_) {
    passes::ChannelRanges& ranges = calibration.operands[node];
    ranges.largest.assign(operand.largest.begin(), operand.largest.end());
    for (double sum : operand.squares) {
      ranges.mean_square.push_back(static_cast<float>(
          std::min<double>(sum / std::max(operand.count, 1.0), std::numeric_limits<float>::max())));
    }
    ranges.negative = operand.negative;
  }
  return calibration;
}

}  // namespace tempra::precision
