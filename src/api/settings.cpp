#include "settings.h"

#include "base/error.h"
#include "base/settings.h"
#include "device/registry.h"

namespace tempra {
namespace {

void apply_settings() {
  api::refresh_tracking();
  for (device::Device* device : device::open_devices()) device->configure();
}

void check_limits(std::string_view name) {
  auto expect_room = [&](const std::string& what, std::optional<uint64_t> limit, uint64_t in_use) {
    if (limit.value_or(in_use) >= in_use) return;
    fail(ErrorCode::invalid_argument, "{} would limit {} to {}, but {} is in use", name, what,
         device::bytes_text(*limit), device::bytes_text(in_use));
  };
  for (device::Device* device : device::open_devices()) {
    expect_room(device->id().id(), device->allocator().limit(),
                device->allocator().statistics().in_use);
  }
  for (bool host : {false, true}) {
    MemoryStats all = device::Allocator::total(host);
    expect_room(host ? "the host" : "all devices", all.limit, all.in_use);
  }
  for (device::Device* device : device::open_devices()) device->allocator().trim();
}

}  // namespace

void api::refresh_settings() {
  config::read_environment();
  static std::atomic<uint64_t> applied = 0;
  if (uint64_t now = config::generation(); applied != now) {
    apply_settings();
    applied = now;
  }
}

std::vector<SettingInfo> settings() {
  api::refresh_settings();
  return config::list();
}

void set_setting(std::string_view name, std::string_view value) {
  config::set(name, value, [&] {
    if (name.starts_with("memory_") || name.ends_with("_bytes") || name == "cache_limit" ||
        name == "cuda_managed" || name == "cuda_oversubscribe") {
      check_limits(name);
    }
    apply_settings();
  });
}

}  // namespace tempra
