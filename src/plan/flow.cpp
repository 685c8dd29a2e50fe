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

std::vector<Flow> trace_flow(const Plan& plan) {
  struct Result {
    size_t maker = 0;
    size_t last_reader = 0;
  };
  std::vector<Flow> layers;
  std::map<ValueId, Result> results;
  auto read = [&](ValueId value) -> const Result* {
    auto found = results.find(plan.root(value));
    if (found == results.end()) return nullptr;
    found->second.last_reader = layers.size() - 1;
    return &found->second;
  };
  for (int index = 0; index < plan.end_block(0); ++index) {
    const Block& block = plan.blocks[index];
    for (const Step& step : block.steps) {
      bool is_layer = step.kind == Step::Kind::launch || step.kind == Step::Kind::call;
      if (is_layer) layers.push_back({&step});
      for (ValueId input : step.inputs) {
        const Result* result = read(input);
        if (is_layer && result != nullptr) layers.back().reads.insert(result->maker);
      }
      if (!is_layer) continue;
      for (ValueId output : step.outputs)
        results[plan.root(output)] = {layers.size() - 1, layers.size() - 1};
    }
    for (ValueId output : block.outputs) read(output);
  }
  std::vector<uint64_t> ending(layers.size());
  for (const auto& [value, result] : results) {
    layers[result.maker].live_bytes += typical_bytes(plan, value);
    ending[result.last_reader] += typical_bytes(plan, value);
  }
  for (size_t i = 1; i < layers.size(); ++i)
    layers[i].live_bytes += layers[i - 1].live_bytes - ending[i - 1];
  return layers;
}

}  // namespace tempra::plan
