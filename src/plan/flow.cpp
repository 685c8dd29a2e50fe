#include "plan/flow.h"

#include <algorithm>

namespace tempra::plan {

ir::Ints typical_shape(const Plan& plan, ValueId value) {
  ir::Ints shape = evaluate(plan.values[value].type.shape, plan.points[0].symbols.typical());
  for (int64_t& size : shape) size = std::max<int64_t>(size, 0);
  return shape;
}

uint64_t typical_bytes(const Plan& plan, ValueId value) {
  uint64_t bytes = dtype_size(plan.values[value].type.dtype);
  for (int64_t size : typical_shape(plan, value)) bytes *= size;
  return bytes;
}

namespace {

class Tracer {
 public:
  explicit Tracer(const Plan& plan) : plan_(plan) {}

  std::vector<Flow> run() && {
    visit(plan_.blocks[0]);
    for (ValueId output : plan_.blocks[0].outputs) read(output);
    std::vector<uint64_t> ending(layers_.size());
    for (const Result& result : results_) {
      layers_[result.maker].live_bytes += result.bytes;
      ending[result.last_reader] += result.bytes;
    }
    for (size_t i = 1; i < layers_.size(); ++i)
      layers_[i].live_bytes += layers_[i - 1].live_bytes - ending[i - 1];
    return std::move(layers_);
  }

 private:
  struct Result {
    size_t maker = 0;
    size_t last_reader = 0;
    uint64_t bytes = 0;
  };

  std::set<size_t>& sources(ValueId value) { return sources_[plan_.root(value)]; }

  /// By the latest layer. Gives the layers that may have made it.
  std::set<size_t> read(ValueId value) {
    std::set<size_t> makers;
    for (size_t index : sources(value)) {
      results_[index].last_reader = layers_.size() - 1;
      makers.insert(results_[index].maker);
    }
    return makers;
  }

  /// A condition comes first where there is one, so the two lists end together.
  void pass(const std::vector<ValueId>& from, const std::vector<ValueId>& to) {
    for (auto a = from.rbegin(), b = to.rbegin(); a != from.rend() && b != to.rend(); ++a, ++b)
      sources(*b).merge(std::set(sources(*a)));
  }

  void visit(const Block& block) {
    for (const Step& step : block.steps) {
      for (int inner : step.blocks) {
        pass(step.inputs, plan_.blocks[inner].inputs);
        visit(plan_.blocks[inner]);
        pass(plan_.blocks[inner].outputs, step.outputs);
      }
      bool is_layer = step.kind == Step::Kind::launch || step.kind == Step::Kind::call;
      if (is_layer) layers_.push_back({&step});
      for (ValueId input : step.inputs) {
        std::set<size_t> makers = read(input);
        if (is_layer) layers_.back().reads.merge(makers);
      }
      if (!is_layer) continue;
      for (ValueId output : step.outputs) {
        sources(output) = {results_.size()};
        results_.push_back({layers_.size() - 1, layers_.size() - 1, typical_bytes(plan_, output)});
      }
    }
  }

  const Plan& plan_;
  std::vector<Flow> layers_;
  std::vector<Result> results_;
  std::map<ValueId, std::set<size_t>> sources_;  // Places among the results.
};

bool has_any(const Shape& shape, const std::set<int>& symbols) {
  std::set<int> found;
  for (const Dim& size : shape) size.collect_symbols(found);
  return std::ranges::any_of(found, [&](int id) { return symbols.contains(id); });
}

void add_reductions(const ir::Graph& graph, const std::set<int>& batch,
                    std::vector<std::string>& names) {
  std::vector<bool> has_rows(graph.values.size());
  for (ir::ValueId input : graph.inputs) has_rows[input] = has_any(graph.shape(input), batch);
  for (const ir::Node& node : graph.nodes) {
    if (std::ranges::none_of(node.inputs, [&](ir::ValueId it) { return has_rows[it]; })) continue;
    for (const auto& [name, attribute] : node.attributes) {
      if (const auto* inner = std::get_if<ir::GraphPtr>(&attribute))
        add_reductions(**inner, batch, names);
    }
    for (ir::ValueId output : node.outputs) {
      has_rows[output] = has_any(graph.shape(output), batch);
      std::string name = node.origins.empty() ? std::string(node.name()) : node.origins[0];
      if (!has_rows[output] && std::ranges::count(names, name) == 0) names.push_back(name);
    }
  }
}

}  // namespace

std::vector<Flow> trace_flow(const Plan& plan) { return Tracer(plan).run(); }

std::vector<std::string> find_batch_reductions(const ir::Graph& graph) {
  std::set<int> batch;
  for (ir::ValueId input : graph.inputs) {
    if (!graph.shape(input).empty()) graph.shape(input)[0].collect_symbols(batch);
  }
  std::vector<std::string> names;
  add_reductions(graph, batch, names);
  return names;
}

}  // namespace tempra::plan
