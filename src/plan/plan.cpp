#include "plan/plan.h"

#include <algorithm>
#include <span>

#include "base/error.h"
#include "ir/binary.h"

namespace tempra::plan {
namespace {

void collect_weights(const ir::Graph& graph, Model& model) {
  for (const ir::Node& node : graph.nodes) {
    for (const auto& [name, value] : node.attributes) {
      if (const auto* body = std::get_if<ir::GraphPtr>(&value)) collect_weights(**body, model);
      const auto* tensor = std::get_if<Tensor>(&value);
      if (tensor != nullptr && model.find_weight(*tensor) < 0) {
        model.add_weight({*tensor, node.origins});
      }
    }
  }
}

std::vector<const Step*> launches(std::span<const Block> blocks) {
  std::vector<const Step*> all;
  for (const Block& block : blocks) {
    for (const Step& step : block.steps) {
      if (step.kind == Step::Kind::launch) all.push_back(&step);
    }
  }
  return all;
}

}  // namespace

std::string Fingerprint::text() const {
  std::string versions;
  for (char c : libraries) versions += c == '\n' ? ", " : std::string(1, c);
  if (versions.ends_with(", ")) versions.resize(versions.size() - 2);
  return fmt::format("{} {} ({}{}{})", device.kind, quote(name), architecture,
                     versions.empty() ? "" : "; ", versions);
}

std::vector<int> Plan::weights_of(const Step& step) const {
  std::vector<int> weights;
  for (ValueId input : step.inputs) weights.push_back(values[input].weight);
  return weights;
}

std::vector<const Step*> Plan::layers() const { return launches(blocks); }

std::vector<const Step*> Plan::layers(int point) const {
  return launches({blocks.begin() + points[point].block, blocks.begin() + end_block(point)});
}

int Plan::end_block(int point) const {
  return point + 1 < std::ssize(points) ? points[point + 1].block : static_cast<int>(blocks.size());
}

ValueId Plan::end_value(int point) const {
  return point + 1 < std::ssize(points) ? points[point + 1].first_value
                                        : static_cast<ValueId>(values.size());
}

std::vector<int> Plan::append(Plan other) {
  std::vector<int> places;
  for (Kernel& kernel : other.kernels) {
    auto same = std::find_if(kernels.begin(), kernels.end(), [&](const Kernel& known) {
      auto alike = [](const Candidate& a, const Candidate& b) { return a.rejected == b.rejected; };
      return known.tactic == kernel.tactic && known.region == kernel.region &&
             std::equal(known.candidates.begin(), known.candidates.end(), kernel.candidates.begin(),
                        kernel.candidates.end(), alike);
    });
    places.push_back(static_cast<int>(same - kernels.begin()));
    if (same == kernels.end()) kernels.push_back(std::move(kernel));
  }
  Point& point = points.emplace_back(std::move(other.points.at(0)));
  point.block = static_cast<int>(blocks.size());
  point.first_value = static_cast<ValueId>(values.size());
  auto shift = [](std::vector<int>& ids, int by) {
    for (int& id : ids) id += by;
  };
  for (Value& value : other.values) {
    if (value.shares >= 0) value.shares += point.first_value;
    values.push_back(std::move(value));
  }
  for (Block& block : other.blocks) {
    shift(block.inputs, point.first_value);
    shift(block.outputs, point.first_value);
    for (Step& step : block.steps) {
      shift(step.inputs, point.first_value);
      shift(step.outputs, point.first_value);
      shift(step.blocks, point.block);
      if (step.kind == Step::Kind::launch) step.kernel = places[step.kernel];
    }
    blocks.push_back(std::move(block));
  }
  return places;
}

std::string precision_name(DType dtype) {
  switch (dtype) {
    case DType::float64: return "fp64";
    case DType::float32: return "fp32";
    case DType::float16: return "fp16";
    case DType::bfloat16: return "bf16";
    default: return std::string(dtype_name(dtype));
  }
}

std::string tactic_of_call(const Step& call) {
  return fmt::format("call/{}/{}", call.callee, call.version);
}

std::vector<int> find_twins(const std::vector<Kernel>& kernels) {
  std::map<std::tuple<std::string_view, uint32_t, std::string_view, std::string>, int> firsts;
  std::vector<int> twins;
  for (const Kernel& kernel : kernels) {
    auto first = firsts.try_emplace(
        {kernel.tactic, kernel.tactic_flags, kernel.code, ir::without_typical(kernel.region)},
        static_cast<int>(twins.size()));
    twins.push_back(first.first->second);
  }
  return twins;
}

Model::Model(ir::Graph graph, uint32_t region_flags)
    : graph(std::move(graph)), region_flags(region_flags) {
  collect_weights(this->graph, *this);
}

int Model::find_weight(const Tensor& tensor) const {
  auto found = places_.find({tensor.data(), tensor.dtype(), tensor.shape()});
  return found == places_.end() ? -1 : found->second;
}

void Model::add_weight(Weight weight) {
  const Tensor& tensor = weight.tensor;
  places_.try_emplace({tensor.data(), tensor.dtype(), tensor.shape()},
                      static_cast<int>(weights.size()));
  weights.push_back(std::move(weight));
}

}  // namespace tempra::plan
