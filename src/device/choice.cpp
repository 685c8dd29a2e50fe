#include "device/choice.h"

#include <map>

#include "base/error.h"
#include "base/settings.h"

namespace tempra::device {
namespace {

/// Each item of a list, as what stands before and after its "=".
std::vector<std::pair<tempra::Device, std::string>> items(const std::string& list) {
  std::vector<std::pair<tempra::Device, std::string>> all;
  for (const std::string& item : config::split(list, ',')) {
    std::vector<std::string> sides = config::split(item, '=');
    all.emplace_back(tempra::Device::parse(sides[0]), sides.back());
  }
  return all;
}

}  // namespace

std::vector<std::string> Visibility::kinds() const {
  std::vector<std::string> all;
  for (const std::string* list : {&visible_devices, &virtual_devices}) {
    for (const auto& item : items(*list)) all.push_back(item.first.kind);
  }
  return all;
}

std::vector<Part> arrange(const std::string& kind, int count, const Visibility& visibility) {
  auto is_own = [&](const tempra::Device& id, std::string_view setting) {
    if (id.kind == kind && id.index >= count) {
      fail(ErrorCode::invalid_argument, "{} names {}, but the machine has {} of that kind", setting,
           id.id(), count == 0 ? "no device" : fmt::format("only {}", count));
    }
    return id.kind == kind;
  };
  std::vector<int> order;
  for (const auto& item : items(visibility.visible_devices)) {
    if (is_own(item.first, "visible_devices (TEMPRA_VISIBLE_DEVICES)"))
      order.push_back(item.first.index);
  }
  for (int i = order.empty() ? 0 : count; i < count; ++i) order.push_back(i);

  std::map<int, std::vector<std::string>> shares;
  for (const auto& [id, sizes] : items(visibility.virtual_devices)) {
    constexpr std::string_view kSetting = "virtual_devices (TEMPRA_VIRTUAL_DEVICES)";
    if (id.is_host()) fail(ErrorCode::invalid_argument, "{} cannot split the host", kSetting);
    if (is_own(id, kSetting)) shares[id.index] = config::split(sizes, '+');
  }
  std::vector<Part> parts;
  for (int physical : order) {
    if (!shares.contains(physical)) parts.push_back({physical});
    for (const std::string& size : shares[physical]) parts.push_back({physical, std::stoull(size)});
  }
  for (const auto& [id, most] : items(visibility.device_count)) {
    if (id.kind == kind) parts.resize(std::min<size_t>(parts.size(), std::stoull(most)));
  }
  return parts;
}

bool is_compatible(const Wanted& wanted, const Present& present) {
  bool covered = wanted.architecture == present.architecture ||
                 (!present.family.empty() && wanted.architecture == present.family);
  return wanted.id.kind == present.id.kind && covered &&
         (!present.fixed_function || wanted.name == present.name);
}

Preference preference(const Wanted& wanted, const Present& present) {
  return {wanted.name == present.name, present.current, wanted.id == present.id, -present.id.index};
}

std::optional<size_t> choose(const Wanted& wanted, std::span<const Present> machine) {
  std::optional<size_t> best;
  for (size_t i = 0; i < machine.size(); ++i) {
    if (!is_compatible(wanted, machine[i])) continue;
    if (!best || preference(wanted, machine[i]) > preference(wanted, machine[*best])) best = i;
  }
  return best;
}

}  // namespace tempra::device
