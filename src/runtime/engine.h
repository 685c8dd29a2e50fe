#pragma once

#include <memory>
#include <vector>

#include "device/device.h"
#include "plan/plan.h"
#include "runtime/callee.h"
#include "runtime/program.h"
#include "runtime/weights.h"

namespace tempra::runtime {

/// With `portable`, as one of its family.
plan::Fingerprint fingerprint(const device::Device& device, bool portable = false);

/// A plan with its kernels and weights on a device. It never changes, so threads share it.
class Engine {
 public:
  using Kernels = std::vector<std::shared_ptr<const device::Kernel>>;

  /// Validates the plan. The store gives the model, the device and the account. `loaded` are the
  /// plan's kernels, where the caller has them already.
  Engine(std::shared_ptr<const plan::Plan> plan, std::shared_ptr<WeightStore> store, int threads,
         Kernels loaded = {});

  const plan::Model& model() const { return store_->model(); }
  const plan::Plan& plan() const { return *plan_; }
  const Program& program() const { return program_; }
  device::Device& device() const { return store_->device(); }
  const std::shared_ptr<device::Account>& account() const { return store_->account(); }
  int threads() const { return threads_; }
  uint64_t weight_bytes() const { return weight_bytes_; }

  const device::Kernel& kernel(int layer) const {
    return *kernels_[program_.layers[layer]->kernel];
  }
  /// For each input of the layer, its weight as the kernel wants it, or null.
  const std::vector<WeightStore::Resident>& weights(int layer) const { return weights_[layer]; }
  /// The weights that host steps and outputs need, as they are.
  const std::map<ValueId, WeightStore::Resident>& plain_weights() const { return plain_weights_; }
  const Callee& callee(const plan::Step& step) const { return callees_.at(&step); }

 private:
  void load_kernels();
  void load_weights();

  std::shared_ptr<const plan::Plan> plan_;
  std::shared_ptr<WeightStore> store_;
  int threads_;
  Program program_;
  Kernels kernels_;
  std::map<const plan::Step*, Callee> callees_;
  std::vector<std::vector<WeightStore::Resident>> weights_;
  std::map<ValueId, WeightStore::Resident> plain_weights_;
  uint64_t weight_bytes_ = 0;
};

}  // namespace tempra::runtime
