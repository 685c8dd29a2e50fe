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

plan::Fingerprint fingerprint(const device::Device& device, bool portable) {
  const tempra_device_info& info = device.info();
  portable = portable && *info.family != '\0';
  return {device.id(),    info.name,          portable ? info.family : info.architecture,
          info.libraries, info.compute_units, portable};
}

Engine::Engine(std::shared_ptr<const plan::Plan> plan, std::shared_ptr<WeightStore> store,
               int threads, Kernels loaded)
    : plan_(std::move(plan)),
      store_(std::move(store)),
      threads_(threads),
      program_(model(), validated(model(), *plan_)),
      kernels_(std::move(loaded)) {
  for (const plan::Block& block : plan_->blocks) {
    for (const plan::Step& step : block.steps) {
      if (step.kind == plan::Step::Kind::call) callees_.try_emplace(&step, step, device());
    }
  }
  load_kernels();
  load_weights();
}

void Engine::load_kernels() {
  std::vector<int> twins = plan::find_twins(plan_->kernels);
  std::vector<int> missing;
  for (int i = 0; kernels_.empty() && i < std::ssize(twins); ++i) {
    if (twins[i] == i) missing.push_back(i);
  }
  kernels_.resize(twins.size());
  run_in_parallel(missing.size(), config::build_threads(), [&](size_t job) {
    const plan::Kernel& kernel = plan_->kernels[missing[job]];
    uint32_t flags = model().region_flags | (plan_->target.portable ? TEMPRA_REGION_PORTABLE : 0);
    tempra_region region = device::describe_region(kernel.region, flags, threads_);
    try {
      kernels_[missing[job]] = std::make_shared<device::Kernel>(device(), region, kernel.tactic,
                                                                kernel.code, kernel.tactic_flags);
    } catch (const Error& error) {
      fail(error.code(), "{} cannot load the tactic {}: {}", device().text(), quote(kernel.tactic),
           error.what());
    }
  });
  for (size_t i = 0; i < twins.size(); ++i) kernels_[i] = kernels_[twins[i]];
}

void Engine::load_weights() {
  // Each form is made once, by the first of its readers.
  std::map<WeightStore::Form, std::vector<std::pair<int, size_t>>> readers;
  std::vector<const std::vector<std::pair<int, size_t>>*> jobs;
  weights_.resize(program_.layers.size());
  for (int layer = 0; layer < std::ssize(weights_); ++layer) {
    std::vector<int> weights = plan_->weights_of(*program_.layers[layer]);
    weights_[layer].resize(weights.size());
    for (size_t i = 0; i < weights.size(); ++i) {
      if (weights[i] < 0) continue;
      auto& all = readers[store_->form(weights, kernel(layer), i)];
      if (all.empty()) jobs.push_back(&all);
      all.emplace_back(layer, i);
    }
  }
  std::vector<WeightStore::Form> forms;
  for (const auto& entry : readers) forms.push_back(entry.first);
  store_->expect(forms);
  run_in_parallel(jobs.size(), config::build_threads(), [&](size_t job) {
    auto [first, input] = jobs[job]->front();
    tracking::InLayer in_layer(program_.layers[first]->name);
    WeightStore::Resident weight =
        store_->packed(plan_->weights_of(*program_.layers[first]), kernel(first), input);
    for (auto [layer, i] : *jobs[job]) weights_[layer][i] = weight;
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
