// Which devices are offered under which numbers, and which of them suits a plan. All of this is
// pure, so that it can be tested on machines that are made up.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "tempra/tensor.hpp"

namespace tempra::device {

/// The settings of these names, in their plain forms.
struct Visibility {
  std::string visible_devices;
  std::string virtual_devices;
  std::string device_count;

  /// The kinds whose devices they name by number.
  std::vector<std::string> kinds() const;
};

struct Part {
  int physical = 0;
  uint64_t share = 0;  ///< The memory of a virtual device; else 0.

  auto operator<=>(const Part&) const = default;
};

/// One for each logical device of a kind that has `count` physical ones. A number beyond those is
/// an error.
std::vector<Part> arrange(const std::string& kind, int count, const Visibility& visibility);

/// What a plan was made for.
struct Wanted {
  tempra::Device id;  ///< Its index is only a hint.
  std::string name;
  std::string architecture;  ///< Or a family of them.
};

struct Present {
  tempra::Device id;
  std::string name;
  std::string architecture;
  std::string family = {};
  bool fixed_function = false;
  bool current = false;  ///< For the calling thread.
};

bool is_compatible(const Wanted& wanted, const Present& present);

/// Among compatible devices the greatest wins: the same name, then the caller's current device,
/// then the recorded id, then the lowest.
using Preference = std::tuple<bool, bool, bool, int>;
Preference preference(const Wanted& wanted, const Present& present);

/// The place of the best compatible device.
std::optional<size_t> choose(const Wanted& wanted, std::span<const Present> machine);

}  // namespace tempra::device
