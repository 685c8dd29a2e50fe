#include "runtime/weights.h"

#include <algorithm>
#include <bit>

#include "base/error.h"
#include "device/registry.h"

namespace tempra::runtime {

WeightStore::WeightStore(std::shared_ptr<const plan::Model> model, device::Device& device,
                         std::shared_ptr<device::Account> account)
    : model_(std::move(model)), account_(std::move(account)), stream_(device, 1) {}

WeightStore::Form WeightStore::form(std::span<const int> weights, const device::Kernel& kernel,
                                    size_t input) const {
  device::Packing packing = kernel.packing(input);
  Form form = plain_form(weights[input]);
  form.on_host = kernel.host_region() != nullptr;
  if (packing.size == 0) return form;
  form.bytes = packing.size;
  form.packing = std::move(packing.name);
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

bool WeightStore::is_borrowed(const Form& form, const device::Device& home) const {
  auto start = reinterpret_cast<uintptr_t>(model_->weights[form.weight].tensor.data());
  return home.shares_host_memory() && form.is_plain() && start != 0 && home.aligned(start) == start;
}

void WeightStore::expect(const std::vector<Form>& forms) {
  uint64_t bytes = 0;
  for (std::lock_guard lock(mutex_); const Form& form : forms) {
    if (form.on_host || is_borrowed(form, device()) || !resident_[form].expired()) continue;
    bytes += device().aligned(std::max<uint64_t>(form.bytes, 1));
  }
  device().allocator().expect(bytes);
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
  device::Device& home = form.on_host ? device::host_device() : device();
  device::Allocator& allocator = home.allocator();
  bool host = home.shares_host_memory();
  if (is_borrowed(form, home)) {
    return std::make_shared<device::Allocation>(
        allocator.borrow(tensor.data(), form.bytes, account_, "weights"));
  }
  auto memory =
      std::make_shared<device::Allocation>(allocator.allocate(form.bytes, account_, "weights"));
  if (host) {
    char* to = static_cast<char*>(memory->at().handle) + memory->at().offset;
    pack ? pack(to) : void(std::copy_n(tensor.data<char>(), form.bytes, to));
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
