// The one parser of settings' values.
#include <algorithm>
#include <charconv>
#include <set>

#include "base/error.h"
#include "base/setting_table.h"
#include "base/settings.h"
#include "tempra/tensor.hpp"

namespace tempra {
namespace config {
namespace {

using Kind = Setting::Kind;
using Text = std::optional<std::string>;

std::string shift_case(std::string_view text, char from, char to) {
  std::string result(text);
  for (char& c : result) {
    if (c >= from && c < from + 26) c = static_cast<char>(c - from + to);
  }
  return result;
}

template <typename Number>
std::optional<Number> number(std::string_view text) {
  Number value{};
  auto parsed = std::from_chars(text.data(), text.data() + text.size(), value);
  if (parsed.ec != std::errc() || parsed.ptr != text.data() + text.size()) return std::nullopt;
  return value;
}

std::optional<uint64_t> read_size(std::string_view text) {
  text = trim(text);
  size_t digits = std::min(text.find_first_not_of("0123456789."), text.size());
  std::string unit = lower(trim(text.substr(digits)));
  long double scale = 1;
  if (!unit.empty() && unit != "b") {
    size_t power = std::string_view("kmgt").find(unit[0]);
    std::string rest = unit.substr(1);
    if (power == std::string_view::npos || (!rest.empty() && rest != "ib" && rest != "b")) {
      return std::nullopt;
    }
    for (size_t i = 0; i <= power; ++i) scale *= rest == "b" ? 1000 : 1024;
  }
  auto value = number<double>(text.substr(0, digits));
  if (!value || *value * scale >= 0x1p63L) return std::nullopt;
  return static_cast<uint64_t>(*value * scale + 0.5L);
}

bool is_among(std::string_view word, std::string_view list) {
  return std::ranges::count(split(list, ','), word) > 0;
}

/// `numbered` asks for the index, without which "cuda" might be meant as all of that kind.
Text read_device(std::string_view text, bool numbered) {
  try {
    Device device = Device::parse(text);
    if (!numbered || device.is_host() || text.find(':') != text.npos) return device.id();
  } catch (const Error&) {
  }
  return std::nullopt;
}

Text read_item(const Setting& setting, const std::string& item) {
  if (setting.kind == Kind::any_of) return is_among(item, setting.choices) ? Text(item) : Text();
  if (setting.kind == Kind::devices) return read_device(item, true);
  std::vector<std::string> sides = split(item, '=');
  if (sides.size() != 2) return std::nullopt;
  if (setting.kind == Kind::counts) {
    auto count = number<int>(sides[1]);
    if (!read_device(sides[0], false) || sides[0].find(':') != item.npos || count.value_or(-1) < 0)
      return std::nullopt;
    return fmt::format("{}={}", sides[0], *count);
  }
  Text device = read_device(sides[0], true);
  std::vector<uint64_t> sizes;
  for (const std::string& part : split(sides[1], '+')) sizes.push_back(read_size(part).value_or(0));
  if (!device || sizes.empty() || std::ranges::count(sizes, 0) > 0) return std::nullopt;
  return *device + "=" + join(sizes, "+");
}

Text read_list(const Setting& setting, const std::string& text) {
  if (setting.kind == Kind::any_of && is_among(text, "all,1,true,yes,on")) {
    return std::string(setting.choices);
  }
  if (setting.kind == Kind::any_of && is_among(text, "none,0,false,no,off")) return "";
  std::vector<std::string> items;
  std::set<std::string> seen;
  for (const std::string& given : split(text, ',')) {
    Text item = read_item(setting, given);
    if (!item || !seen.insert(item->substr(0, item->find('='))).second) return std::nullopt;
    items.push_back(*item);
  }
  return join(items, ",");
}

}  // namespace

std::string_view trim(std::string_view text) {
  size_t first = text.find_first_not_of(" \t\r\n");
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(" \t\r\n") - first + 1);
}

std::string lower(std::string_view text) { return shift_case(text, 'A', 'a'); }
std::string variable(std::string_view name) { return "TEMPRA_" + shift_case(name, 'a', 'A'); }

std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> parts;
  for (size_t begin = 0, end = 0; !text.empty() && begin <= text.size(); begin = end + 1) {
    end = std::min(text.find(separator, begin), text.size());
    parts.emplace_back(trim(text.substr(begin, end - begin)));
  }
  return parts;
}

std::string takes(const Setting& setting) {
  switch (setting.kind) {
    case Kind::boolean: return "on or off";
    case Kind::integer:
      return setting.most == INT32_MAX ? fmt::format("a whole number from {}", setting.least)
                                       : fmt::format("{} to {}", setting.least, setting.most);
    case Kind::size: return "a size such as 512M";
    case Kind::fraction: return "a number from 0 to 1";
    case Kind::device: return "a device such as cuda:1";
    case Kind::devices: return "a list such as cuda:2,cuda:0, with no device twice";
    case Kind::counts: return "a list such as cuda=1,opencl=0";
    case Kind::splits: return "a list such as cuda:0=8G+4G,cuda:1=2G+2G";
    case Kind::path: return "a path";
    case Kind::any_of: return "all, or any of " + join(split(setting.choices, ','), ", ");
    case Kind::choice: break;
  }
  std::string words = join(split(setting.choices, ','), ", ");
  return words.replace(words.rfind(", "), 2, " or ");
}

std::optional<std::string> parse(const Setting& setting, std::string_view given) {
  std::string text(trim(given));
  if (text.empty() && setting.fallback.empty()) return text;
  switch (setting.kind) {
    case Kind::boolean:
      if (is_among(lower(text), "1,true,yes,on")) return "1";
      if (is_among(lower(text), "0,false,no,off")) return "0";
      break;
    case Kind::integer:
      if (auto n = number<int64_t>(text); n && *n >= setting.least && *n <= setting.most) {
        return std::to_string(*n);
      }
      break;
    case Kind::size:
      if (auto size = read_size(text)) return std::to_string(*size);
      break;
    case Kind::fraction:
      if (auto x = number<double>(text); x && *x >= 0 && *x <= 1) return text;
      break;
    case Kind::choice:
      if (is_among(lower(text), setting.choices)) return lower(text);
      break;
    case Kind::device: return read_device(lower(text), false);
    case Kind::any_of:
    case Kind::devices:
    case Kind::counts:
    case Kind::splits: return read_list(setting, lower(text));
    case Kind::path:
      if (text.find('\0') == std::string::npos) return text;
  }
  return std::nullopt;
}

}  // namespace config

uint64_t parse_size(std::string_view text) {
  if (auto size = config::read_size(text)) return *size;
  fail(ErrorCode::invalid_argument, "expected a size such as 512M, 4GiB or 2GB, found {}",
       quote(text));
}

}  // namespace tempra
