#include "runtime/weights.h"

#include <cstring>

namespace tempra::runtime {

WeightStore::WeightStore(std::shared_ptr<const plan::Model> model, device::Device& device,
                         std::shared_ptr<device::Account> account)
    : model_(std::move(model)), account_(std::move(account)), stream_(device, 1) {}

WeightStore::Resident WeightStore::plain(int weight) { return find({weight, nullptr, 0}, 0); }

WeightStore::Resident WeightStore::packed(int weight, const device::Kernel& kernel, size_t input) {
  uint64_t size = kernel.packed_size(input);
  return size == 0 ? plain(weight) : find({weight, &kernel, input}, size);
}

WeightStore::Resident WeightStore::find(const Key& key, uint64_t packed_size) {
  std::unique_lock lock(mutex_);
  if (Resident found = resident_[key].lock()) return found;
  lock.unlock();
  Resident made = place(key, packed_size);
  lock.lock();
  if (Resident found = resident_[key].lock()) return found;
  resident_[key] = made;
  return made;
}

WeightStore::Resident WeightStore::place(const Key& key, uint64_t packed_size) {
  auto [weight, kernel, input] = key;
  const Tensor& tensor = model_->weights[weight].tensor;
  device::Allocator& allocator = device().allocator();
  bool host = device().shares_host_memory();
  auto start = reinterpret_cast<uintptr_t>(tensor.data());
  if (host && kernel == nullptr && start != 0 && device().aligned(start) == start) {
    return std::make_shared<device::Allocation>(
        allocator.borrow(tensor.data(), tensor.byte_size(), account_, "weights"));
  }
  uint64_t size = kernel != nullptr ? packed_size : tensor.byte_size();
  auto memory = std::make_shared<device::Allocation>(allocator.allocate(size, account_, "weights"));
  if (host && kernel != nullptr) {
    kernel->pack(input, tensor.data(),
                 static_cast<char*>(memory->at().handle) + memory->at().offset);
  } else {
    Tensor source = kernel != nullptr ? Tensor(DType::uint8, {static_cast<int64_t>(size)}) : tensor;
    if (kernel != nullptr) kernel->pack(input, tensor.data(), source.data());
    std::lock_guard lock(mutex_);
    stream_.upload(memory->at(), source.data(), size);
    stream_.synchronize();
  }
  if (model_->file) model_->file->release({tensor.data<const char>(), tensor.byte_size()});
  return memory;
}

}  // namespace tempra::runtime
