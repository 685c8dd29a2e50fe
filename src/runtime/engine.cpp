#include "runtime/engine.h"

#include "base/error.h"
#include "base/settings.h"
#include "base/threads.h"

namespace tempra::runtime {
namespace {

const plan::Plan& validated(const plan::Model& model, const plan::Plan& plan) {
  plan::validate(model, plan);
  return plan;
}

}  // namespace

plan::Fingerprint fingerprint(const device::Device& device) {
  return {device.id(), device.info().name, device.info().architecture, device.info().libraries};
}

Engine::Engine(std::shared_ptr<const plan::Plan> plan, std::shared_ptr<WeightStore> store,
               int threads, Kernels loaded)
    : plan_(std::move(plan)),
      store_(std::move(store)),
      threads_(threads),
      program_(model(), validated(model(), *plan_)),
      kernels_(std::move(loaded)) {
  if (kernels_.empty()) load_kernels();
  load_weights();
}

void Engine::load_kernels() {
  for (const plan::Kernel& kernel : plan_->kernels) {
    tempra_region region = device::describe_region(kernel.region, model().region_flags, threads_);
    try {
      kernels_.push_back(
          std::make_shared<device::Kernel>(device(), region, kernel.tactic, kernel.code));
    } catch (const Error& error) {
      fail(error.code(), "{} cannot load the tactic {}: {}", device().text(), quote(kernel.tactic),
           error.what());
    }
  }
}

void Engine::load_weights() {
  weights_.resize(program_.layers.size());
  run_in_parallel(weights_.size(), config::build_threads(), [&](size_t layer) {
    const plan::Step& step = *program_.layers[layer];
    std::vector<int> weights;
    for (ValueId input : step.inputs) weights.push_back(plan_->values[input].weight);
    for (size_t i = 0; i < weights.size(); ++i) {
      weights_[layer].push_back(
          weights[i] < 0 ? nullptr : store_->packed(weights, *kernels_[step.kernel], i));
    }
  });
  auto keep_plain = [&](const std::vector<ValueId>& values, bool are_packed) {
    for (ValueId value : values) {
      ValueId root = plan_->root(value);
      int weight = plan_->values[root].weight;
      if (weight >= 0 && (!are_packed || root != value))
        plain_weights_[root] = store_->plain(weight);
    }
  };
  for (const plan::Block& block : plan_->blocks) {
    keep_plain(block.outputs, false);
    for (const plan::Step& step : block.steps) {
      keep_plain(step.inputs, step.kind == plan::Step::Kind::launch);
    }
  }

  std::set<const device::Allocation*> counted = {nullptr};
  auto count = [&](const WeightStore::Resident& weight) {
    if (counted.insert(weight.get()).second) weight_bytes_ += weight->size();
  };
  for (const auto& layer : weights_) {
    for (const auto& weight : layer) count(weight);
  }
  for (const auto& entry : plain_weights_) count(entry.second);
}

}  // namespace tempra::runtime
