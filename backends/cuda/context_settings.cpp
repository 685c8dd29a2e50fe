#include "cuda/context_settings.h"

#include "base/error.h"

namespace tempra::cuda {
namespace {

constexpr std::pair<const char*, CUlimit> kLimits[] = {
    {"cuda_stack_size", CU_LIMIT_STACK_SIZE},
    {"cuda_malloc_heap_size", CU_LIMIT_MALLOC_HEAP_SIZE},
    {"cuda_printf_fifo_size", CU_LIMIT_PRINTF_FIFO_SIZE},
    {"cuda_sync_depth", CU_LIMIT_DEV_RUNTIME_SYNC_DEPTH},
    {"cuda_pending_launches", CU_LIMIT_DEV_RUNTIME_PENDING_LAUNCH_COUNT},
    {"cuda_l2_fetch_granularity", CU_LIMIT_MAX_L2_FETCH_GRANULARITY},
    {"cuda_persisting_l2", CU_LIMIT_PERSISTING_L2_CACHE_SIZE}};

std::optional<uint64_t> read(CUlimit limit) {
  size_t value = 0;
  return driver().cuCtxGetLimit(&value, limit) == CUDA_SUCCESS ? std::optional(value)
                                                               : std::nullopt;
}

void set_limit(const Peer& device, int capability, const char* name, CUlimit limit,
               uint64_t value) {
  if (limit == CU_LIMIT_DEV_RUNTIME_SYNC_DEPTH && capability >= 90) {
    fail(ErrorCode::invalid_argument,
         "{} is refused: from compute capability 9.0 a kernel cannot wait for those that it "
         "launches, and this GPU has {}.{}; unset it",
         name, capability / 10, capability % 10);
  }
  auto most = static_cast<uint64_t>(
      attribute(device.device, CU_DEVICE_ATTRIBUTE_MAX_PERSISTING_L2_CACHE_SIZE));
  if (limit == CU_LIMIT_PERSISTING_L2_CACHE_SIZE && value > most) {
    fail(ErrorCode::invalid_argument, "{} is {} bytes, but this GPU sets aside at most {}", name,
         value, most);
  }
  try {
    check(driver().cuCtxSetLimit(limit, value), "setting it");
  } catch (const Error& error) {
    fail(ErrorCode::invalid_argument, "the driver refuses {} as {}: {}", value, name, error.what());
  }
  if (uint64_t held = read(limit).value_or(value); held != value) {
    sdk::log(sdk::LogLevel::info,
             fmt::format("{} is {}, which the driver has made {}", name, value, held));
  }
}

std::optional<uint64_t> wanted_schedule() {
  std::string name = sdk::setting("cuda_schedule");
  if (name == "auto") return std::nullopt;
  return name == "spin"    ? CU_CTX_SCHED_SPIN
         : name == "yield" ? CU_CTX_SCHED_YIELD
                           : CU_CTX_SCHED_BLOCKING_SYNC;
}

}  // namespace

template <typename Set>
void ContextSettings::update(const std::string& name, std::optional<uint64_t> wanted, uint64_t now,
                             const Set& set) {
  auto known = changes_.find(name);
  if (wanted && (known == changes_.end() || known->second.asked != *wanted)) {
    set(*wanted);
    changes_.try_emplace(name, Change{now}).first->second.asked = *wanted;
  } else if (!wanted && known != changes_.end()) {
    set(known->second.original);
    changes_.erase(known);
  }
}

std::map<std::string, uint64_t> ContextSettings::apply(const Peer& device, int capability) {
  SetupScope scope(device.context);
  std::map<std::string, uint64_t> held;
  for (const auto& entry : kLimits) {
    update(
        entry.first, sdk::setting_number(entry.first), read(entry.second).value_or(0),
        [&](uint64_t value) { set_limit(device, capability, entry.first, entry.second, value); });
    if (auto value = read(entry.second)) held[entry.first] = *value;
  }
  auto flags = [&] {
    unsigned all = 0;
    int active = 0;
    check(driver().cuDevicePrimaryCtxGetState(device.device, &all, &active),
          "reading a context's flags");
    return all;
  };
  update("cuda_schedule", wanted_schedule(), flags() & CU_CTX_SCHED_MASK, [&](uint64_t schedule) {
    unsigned others = flags() & ~(CU_CTX_SCHED_MASK | CU_CTX_MAP_HOST);
    check(driver().cuDevicePrimaryCtxSetFlags(device.device, others | schedule),
          "setting cuda_schedule");
  });
  held["cuda_schedule"] = flags() & CU_CTX_SCHED_MASK;
  return held;
}

}  // namespace tempra::cuda
