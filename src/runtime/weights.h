#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <tuple>

#include "device/stream.h"
#include "plan/plan.h"

namespace tempra::runtime {

/// Puts a model's weights on a device, each once in each form for as long as someone holds it.
/// Any thread may call it.
class WeightStore {
 public:
  using Resident = std::shared_ptr<const device::Allocation>;

  WeightStore(std::shared_ptr<const plan::Model> model, device::Device& device,
              std::shared_ptr<device::Account> account);

  const plan::Model& model() const { return *model_; }
  device::Device& device() const { return stream_.device(); }
  const std::shared_ptr<device::Account>& account() const { return account_; }

  Resident plain(int weight);
  /// As `kernel` wants this input. Whoever holds the result must hold the kernel too.
  Resident packed(int weight, const device::Kernel& kernel, size_t input);

 private:
  using Key = std::tuple<int, const device::Kernel*, size_t>;

  Resident find(const Key& key, uint64_t packed_size);
  Resident place(const Key& key, uint64_t packed_size);

  std::shared_ptr<const plan::Model> model_;
  std::shared_ptr<device::Account> account_;
  std::mutex mutex_;
  device::Stream stream_;
  std::map<Key, std::weak_ptr<const device::Allocation>> resident_;
};

}  // namespace tempra::runtime
