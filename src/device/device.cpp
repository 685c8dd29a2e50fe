#include "device/device.h"

#include <algorithm>

#include "base/dtype.h"
#include "base/error.h"

namespace tempra::device {

tempra_region describe_region(std::string_view graph, uint32_t flags, int threads) {
  return {sizeof(tempra_region), {graph.data(), graph.size()}, flags, threads};
}

Device::Device(const tempra_plugin& api, int index) : api_(api), id_{api.kind, index} {
  info_.struct_size = sizeof info_;
  check(api.device_info(index, &info_));
  for (const char** text : {&info_.name, &info_.vendor, &info_.architecture, &info_.libraries}) {
    if (*text == nullptr) *text = "";
  }
  info_.alignment = std::max<uint64_t>(info_.alignment, 8);
}

DeviceInfo Device::describe() const {
  uint64_t total = info_.memory_total;
  DeviceInfo result{id_,
                    info_.name,
                    info_.vendor,
                    info_.architecture,
                    info_.compute_units,
                    total,
                    open_ ? allocator_->limit() : memory_limit(shares_host_memory(), total, total),
                    std::max(info_.numa_node, 0)};
  for (std::string_view rest = info_.libraries; !rest.empty();) {
    std::string_view line = rest.substr(0, rest.find('\n'));
    rest.remove_prefix(std::min(rest.size(), line.size() + 1));
    size_t space = std::min(line.find(' '), line.size());
    if (space == 0) continue;
    result.libraries.emplace(line.substr(0, space), line.substr(std::min(space + 1, line.size())));
  }
  return result;
}

std::string Device::text() const { return fmt::format("{} ({})", id_.id(), info_.name); }

void Device::check(int status) const {
  if (status == 0) return;
  bool known = status > 0 && status <= static_cast<int>(ErrorCode::internal);
  const char* message = api_.last_error();
  throw Error(known ? static_cast<ErrorCode>(status) : ErrorCode::device,
              message != nullptr ? message : "the back end failed and gave no reason");
}

tempra_device* Device::handle() {
  if (open_) return handle_;
  std::lock_guard lock(mutex_);
  if (!open_) {
    uint64_t free = 0;
    if (api_.open_device(id_.index, &handle_, &free) != 0) {
      fail(ErrorCode::device, "cannot open {}: {}", text(), api_.last_error());
    }
    allocator_ = std::make_unique<Allocator>(*this, free);
    open_ = true;
  }
  return handle_;
}

Allocator& Device::allocator() {
  handle();
  return *allocator_;
}

std::vector<Tactic> Device::list_tactics(const tempra_region& region) {
  std::vector<Tactic> tactics;
  auto emit = [](void* user, const tempra_tactic* tactic) {
    static_cast<std::vector<Tactic>*>(user)->push_back(
        {tactic->name, tactic->source, tactic->flags});
  };
  check(api_.list_tactics(handle(), &region, emit, &tactics));
  return tactics;
}

std::string Device::compile(const tempra_region& region, const std::string& tactic) {
  std::string code;
  auto emit = [](void* user, tempra_bytes bytes) {
    static_cast<std::string*>(user)->append(static_cast<const char*>(bytes.data), bytes.size);
  };
  check(api_.compile(handle(), &region, tactic.c_str(), emit, &code));
  return code;
}

Tensor Device::make_tensor(DType dtype, std::vector<int64_t> shape,
                           const std::shared_ptr<Account>& account) {
  uint64_t size = element_count(shape) * dtype_size(dtype);
  Allocation memory = allocator().allocate(size, account ? account : caller_, "tensors");
  if (has_addresses()) {
    void* address = static_cast<char*>(memory.at().handle) + memory.at().offset;
    return Tensor::view(address, dtype, std::move(shape), id_,
                        std::make_shared<Allocation>(std::move(memory)));
  }
  std::shared_ptr<Allocation> owner(new Allocation(std::move(memory)), [this](Allocation* token) {
    std::unique_ptr<Allocation> ended(token);
    std::lock_guard lock(mutex_);
    tokens_.erase(token);
  });
  std::lock_guard lock(mutex_);
  tokens_.insert(owner.get());
  return Tensor::view(owner.get(), dtype, std::move(shape), id_, owner);
}

tempra_buffer Device::locate(const Tensor& tensor) {
  if (has_addresses()) return {tensor.data(), 0};
  std::lock_guard lock(mutex_);
  if (!tokens_.contains(tensor.data()) || tensor.data<Allocation>()->size() < tensor.byte_size()) {
    fail(ErrorCode::invalid_argument,
         "memory on {} has no addresses: expected a tensor from copy_to or from a run", id_.id());
  }
  return tensor.data<Allocation>()->at();
}

Kernel::Kernel(Device& device, const tempra_region& region, const std::string& tactic,
               std::string_view code)
    : device_(device), handle_(nullptr, device.api().unload) {
  tempra_kernel* kernel = nullptr;
  device.check(device.api().load(device.handle(), &region, tactic.c_str(),
                                 {code.data(), code.size()}, &kernel));
  handle_.reset(kernel);
}

Packing Kernel::packing(size_t input) const {
  Packing packing;
  auto emit = [](void* user, const tempra_packing* given) {
    *static_cast<Packing*>(user) = {given->size, given->name != nullptr ? given->name : "",
                                    given->reads};
  };
  device_.check(device_.api().packing(handle(), input, emit, &packing));
  return packing;
}

void Kernel::pack(size_t input, const void* const* from, void* to) const {
  device_.check(device_.api().pack(handle(), input, from, to));
}

}  // namespace tempra::device
