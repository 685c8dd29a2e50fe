#include "precision/workshop.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "builder/constraints.h"
#include "builder/region.h"
#include "ir/encoding.h"
#include "runtime/context.h"

namespace tempra::precision {

Workshop::Workshop(const builder::Optimizer& optimizer, ir::Graph graph, device::Device& device,
                   builder::Tuning tuning)
    : optimizer_(optimizer),
      graph_(std::move(graph)),
      device_(device),
      tuning_(std::move(tuning)) {}

bool Workshop::is_fast_in(std::string_view precision) const {
  ir::Builder b;
  bool bytes = is_8_bit(precision);
  DType dtype = dtype_of(precision);
  Tensor zeros(dtype, {256, 256});
  std::memset(zeros.data(), 0, zeros.byte_size());
  ir::ValueId left = b.input({dtype, {256, 256}});
  ir::ValueId right = b.constant(zeros);
  b.output(bytes ? b.cast(b.matmul(ir::decode(b, left), ir::decode(b, right)), DType::float16)
                 : b.matmul(left, right));
  plan::Model model(std::move(b).finish(), precision == "tf32" ? TEMPRA_REGION_TF32 : 0);
  return builder::has_tactic(model, device_, tuning_,
                             bytes ? TEMPRA_TACTIC_8_BIT : TEMPRA_TACTIC_TENSOR_CORES);
}

Built Workshop::make(const Recipe& recipe, ir::Graph graph, const builder::Tuning& tuning) const {
  Built built{recipe, optimizer_.finish(std::move(graph), recipe.base, recipe.boost)};
  built.plan = std::make_shared<plan::Plan>(builder::make_plan(built.model, device_, tuning));
  return built;
}

builder::Tuning Workshop::quick_tuning() const {
  LoadOptions options;
  options.threads = tuning_.threads;
  options.progress = tuning_.progress;
  options.tactic_sources = tuning_.tactic_sources;
  options.deterministic = true;  // So that a second build finds the same scales.
  options.effort = 0;
  builder::Tuning tuning(options);
  tuning.portable = tuning_.portable;
  return tuning;
}

void Workshop::calibrate(const Samples& samples) {
  Probe probe(graph_);
  auto is_double = [](const ir::Value& value) { return value.type.dtype == DType::float64; };
  Recipe wide{std::ranges::any_of(graph_.values, is_double) ? "fp64" : "fp32"};
  for (const TensorMap& outputs : run(make(wide, probe.graph(), quick_tuning()), samples))
    probe.add(outputs);
  calibration = probe.result();
}

Built Workshop::tune(const Recipe& recipe) {
  builder::Tuning tuning = tuning_;
  if (tuning.time_limit > 0) {
    std::chrono::duration<double> spent = std::chrono::steady_clock::now() - start_;
    tuning.time_limit = std::max(tuning.time_limit - spent.count(), 1e-6);
  }
  Built built = make(recipe, recipe.mark(graph_, calibration), tuning);
  if (recipe.base != "tf32") tuning_.related.push_back(built.plan);
  return built;
}

Built Workshop::sketch(const Recipe& recipe) const {
  return make(recipe, recipe.mark(graph_, calibration), quick_tuning());
}

Samples Workshop::run(const Built& built, const Samples& samples) const {
  auto store = std::make_shared<runtime::WeightStore>(
      built.model, device_, std::make_shared<device::Account>(device::Account{"a build"}));
  runtime::Context context(
      std::make_shared<runtime::Engine>(built.plan, std::move(store), tuning_.threads));
  Samples outputs;
  for (const TensorMap& sample : samples) {
    try {
      outputs.push_back(context.run(sample));
    } catch (const Error& error) {
      throw Error(error.code(), fmt::format("a sample does not run: {}", error.what()),
                  error.node());
    }
    if (tuning_.progress && !tuning_.progress({"sampling", outputs.size(), samples.size()}))
      fail(ErrorCode::cancelled, "the build was cancelled");
  }
  return outputs;
}

}  // namespace tempra::precision
