#include "runtime/weights.h"

#include <bit>

#include "base/error.h"

namespace tempra::runtime {

WeightStore::WeightStore(std::shared_ptr<const plan::Model> model, device::Device& device,
                         std::shared_ptr<device::Account> account)
    : model_(std::move(model)), account_(std::move(account)), stream_(device, 1) {}

WeightStore::Form WeightStore::form(std::span<const int> weights, const device::Kernel& kernel,
                                    size_t input) const {
  device::Packing packing = kernel.packing(input);
  if (packing.size == 0) return plain_form(weights[input]);
  Form form{weights[input], packing.size, std::move(packing.name)};
  for (uint64_t rest = packing.reads; rest != 0; rest &= rest - 1) {
    auto other = static_cast<size_t>(std::countr_zero(rest));
    if (other >= weights.size() || weights[other] < 0) {
      fail(ErrorCode::device, "a kernel packs a weight with input {}, which is no weight", other);
    }
    form.others.push_back(weights[other]);
  }
  if (form.packing.empty()) {
    form.owner = &kernel;
    form.input = input;
  }
  return form;
}

WeightStore::Resident WeightStore::packed(std::span<const int> weights,
                                          const device::Kernel& kernel, size_t input) {
  Form wanted = form(weights, kernel, input);
  if (wanted.is_plain()) return find(wanted, {});
  return find(wanted, [&](void* to) {
    std::vector<const void*> from;
    for (int weight : weights) {
      from.push_back(weight < 0 ? nullptr : model_->weights[weight].tensor.data());
    }
    kernel.pack(input, from.data(), to);
  });
}

void WeightStore::retain(uint64_t bytes) {
  std::lock_guard lock(mutex_);
  most_retained_ = bytes;
  retained_.clear();
  retained_bytes_ = 0;
}

void WeightStore::note_use(const Form& form, const Resident& resident) {
  if (form.owner != nullptr || resident->size() > most_retained_) return;
  if (retained_.remove(resident) == 0) retained_bytes_ += resident->size();
  retained_.push_front(resident);
  for (; retained_bytes_ > most_retained_; retained_.pop_back()) {
    retained_bytes_ -= retained_.back()->size();
  }
}

WeightStore::Resident WeightStore::find(const Form& form, const Pack& pack) {
  std::unique_lock lock(mutex_);
  Resident found = resident_[form].lock();
  if (!found) {
    bool retains = most_retained_ > 0;
    lock.unlock();
    Resident made;
    try {
      made = place(form, pack);
    } catch (const Error& error) {
      if (!retains || error.code() != ErrorCode::out_of_memory) throw;
      retain(0);
      made = place(form, pack);
    }
    lock.lock();
    found = resident_[form].lock();
    if (!found) resident_[form] = found = made;
  }
  note_use(form, found);
  return found;
}

WeightStore::Resident WeightStore::place(const Form& form, const Pack& pack) {
  const Tensor& tensor = model_->weights[form.weight].tensor;
  device::Allocator& allocator = device().allocator();
  bool host = device().shares_host_memory();
  auto start = reinterpret_cast<uintptr_t>(tensor.data());
  if (host && !pack && start != 0 && device().aligned(start) == start) {
    return std::make_shared<device::Allocation>(
        allocator.borrow(tensor.data(), form.bytes, account_, "weights"));
  }
  auto memory =
      std::make_shared<device::Allocation>(allocator.allocate(form.bytes, account_, "weights"));
  if (host && pack) {
    pack(static_cast<char*>(memory->at().handle) + memory->at().offset);
  } else {
    Tensor source = pack ? Tensor(DType::uint8, {static_cast<int64_t>(form.bytes)}) : tensor;
    if (pack) pack(source.data());
    std::lock_guard lock(mutex_);
    stream_.upload(memory->at(), source.data(), form.bytes);
    stream_.synchronize();
  }
  if (model_->file) model_->file->release({tensor.data<const char>(), tensor.byte_size()});
  return memory;
}

}  // namespace tempra::runtime
