#include "base/settings.h"

#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <numeric>
#include <set>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "base/setting_table.h"
#include "base/threads.h"

namespace tempra::config {
namespace {

std::atomic<uint64_t> changes = 1;

std::string complaint(std::string_view who, const Setting& setting, std::string_view given) {
  return fmt::format("{} takes {}, found {}", who, takes(setting), quote(given));
}

size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (char c : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j <= b.size(); ++j) {
      size_t best = std::min({row[j] + 1, row[j - 1] + 1, diagonal + (c != b[j - 1])});
      diagonal = std::exchange(row[j], best);
    }
  }
  return row.back();
}

std::string too_late(std::string_view who) {
  return fmt::format(
      "{} cannot change once a device is open; set it before the first build or load", who);
}

std::string_view nearest(std::string_view name) {
  auto distance = [&](const Setting& setting) { return edit_distance(name, setting.name); };
  return std::ranges::min_element(all_settings(), {}, distance)->name;
}

std::optional<size_t> position(std::string_view name) {
  auto found = std::ranges::find(all_settings(), name, &Setting::name);
  if (found == all_settings().end()) return std::nullopt;
  return found - all_settings().begin();
}

size_t known_position(std::string_view name) {
  if (auto index = position(name)) return *index;
  fail(ErrorCode::invalid_argument, "there is no setting {}; did you mean {}?", quote(name),
       nearest(lower(name)));
}

std::string environment(const std::string& name) {
  const char* value = std::getenv(name.c_str());
  return value != nullptr ? value : "";
}

std::string default_of(const Setting& setting) {
  if (setting.name == "max_threads") {
    std::string list = environment("OMP_NUM_THREADS");
    std::string first = parse(setting, list.substr(0, list.find(','))).value_or("");
    return first.empty() ? std::to_string(available_cores()) : first;
  }
  if (setting.name == "cache_dir") {
    std::string cache = environment("XDG_CACHE_HOME");
    std::string home = environment("HOME");
    if (cache.starts_with('/')) return cache + "/tempra";
    return home.empty() ? "" : home + "/.cache/tempra";
  }
  return parse(setting, setting.fallback).value();
}

struct Store {
  struct Slot {
    std::optional<std::string> given;
    std::string from_environment;
    std::string fallback;

    bool operator==(const Slot&) const = default;
  };

  std::mutex mutex;
  std::vector<Slot> slots{all_settings().size()};
  std::set<std::string> warned;
  bool frozen = false;

  Store() { read(); }

  /// False, and nothing changes, where the setting is fixed by now.
  bool change(size_t index, Slot slot) {
    if (slot == slots[index]) return true;
    std::string before = value(index);
    std::swap(slots[index], slot);
    if (value(index) == before) return true;
    if (frozen && all_settings()[index].fixed) {
      slots[index] = std::move(slot);
      return false;
    }
    ++changes;
    return true;
  }

  /// Gives the first complaint, if any.
  std::string read() {
    std::string problem;
    for (size_t i = 0; i < slots.size(); ++i) {
      const Setting& setting = all_settings()[i];
      std::string name = variable(setting.name);
      std::string text = environment(name);
      auto value = trim(text).empty() ? "" : parse(setting, text);
      if (!value && !slots[i].given && problem.empty()) problem = complaint(name, setting, text);
      if (!change(i, {slots[i].given, value.value_or(""), default_of(setting)}) && problem.empty())
        problem = too_late(name);
    }
    return problem;
  }

  std::string value(size_t index) const {
    const Slot& slot = slots[index];
    std::string text = slot.given.value_or(slot.from_environment);
    if (!text.empty()) return text;
    return all_settings()[index].name == "threads_per_run" ? value(known_position("max_threads"))
                                                           : slot.fallback;
  }

  const char* source(size_t index) const {
    if (slots[index].given) return "api";
    return slots[index].from_environment.empty() ? "default" : "environment";
  }
};

/// Never destroyed: engines may outlive static destructors.
Store& store() {
  static auto* const store = new Store;
  return *store;
}

/// Gives what was there before.
std::optional<std::string> give(size_t index, std::optional<std::string> value) {
  std::lock_guard lock(store().mutex);
  Store::Slot slot = store().slots[index];
  std::swap(slot.given, value);
  if (store().change(index, std::move(slot))) return value;
  throw Error(ErrorCode::invalid_argument, too_late(all_settings()[index].name));
}

}  // namespace

void read_environment() {
  std::unique_lock lock(store().mutex);
  std::string problem = store().read();
  std::vector<std::string> unknown;
  constexpr std::string_view kPrefix = "TEMPRA_";
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    std::string name(*entry, std::strcspn(*entry, "="));
    if (!name.starts_with(kPrefix)) continue;
    std::string plain = lower(name.substr(kPrefix.size()));
    bool known = position(plain) && variable(plain) == name;
    if (!known && store().warned.insert(name).second) unknown.push_back(name);
  }
  lock.unlock();
  for (const std::string& name : unknown) {
    log_line(Severity::warning, "{} is not a setting; did you mean {}?", quote(name),
             variable(nearest(lower(name.substr(kPrefix.size())))));
  }
  if (!problem.empty()) throw Error(ErrorCode::invalid_argument, problem);
}

uint64_t generation() { return changes.load(std::memory_order_relaxed); }

void freeze() {
  std::lock_guard lock(store().mutex);
  store().frozen = true;
}

std::optional<std::string> find(std::string_view name) {
  auto index = position(name);
  if (!index) return std::nullopt;
  std::lock_guard lock(store().mutex);
  return store().value(*index);
}

std::string text(std::string_view name) { return find(name).value(); }
int64_t integer(std::string_view name) { return std::stoll(text(name)); }

double real(std::string_view name) {
  std::string digits = text(name);
  double value = 0;
  std::from_chars(digits.data(), digits.data() + digits.size(), value);
  return value;
}

bool is_on(std::string_view name) {
  std::string value = text(name);
  return !value.empty() && value != "0";
}

std::optional<int64_t> integer_if_set(std::string_view name) {
  std::string value = text(name);
  return value.empty() ? std::nullopt : std::optional<int64_t>(std::stoll(value));
}

bool Switch::operator()() const {
  uint64_t now = generation();
  uint64_t state = state_.load(std::memory_order_relaxed);
  if (state >> 1 != now) state_ = state = now << 1 | uint64_t{is_on(name_)};
  return (state & 1) != 0;
}

std::string checked(std::string_view name, std::string_view value) {
  const Setting& setting = all_settings()[known_position(name)];
  if (auto plain = parse(setting, value)) return *plain;
  throw Error(ErrorCode::invalid_argument, complaint(name, setting, value));
}

void set(std::string_view name, std::string_view value, const std::function<void()>& accept) {
  size_t index = known_position(name);
  auto before = give(index, checked(name, value));
  try {
    if (accept) accept();
  } catch (...) {
    give(index, before);
    throw;
  }
}

void unset(std::string_view name) { give(known_position(name), std::nullopt); }

std::vector<SettingInfo> list() {
  std::lock_guard lock(store().mutex);
  std::vector<SettingInfo> all;
  for (const Setting& setting : all_settings()) {
    all.push_back(
        {std::string(setting.name), store().value(all.size()), store().source(all.size()),
         std::string(setting.help) + (setting.fixed ? ". Fixed once a device is open" : "")});
  }
  return all;
}

std::string manual_table() {
  return join(all_settings(), "", [](const Setting& setting) {
    std::string_view fallback = setting.fallback.empty() ? "unset" : setting.fallback;
    if (setting.kind == Setting::Kind::boolean) fallback = fallback == "1" ? "on" : "off";
    return fmt::format("| `{}`{} | {} | {} | {} |\n", setting.name, setting.fixed ? " (fixed)" : "",
                       takes(setting), fallback, setting.help);
  });
}

int build_threads() {
  size_t index = known_position("max_threads");
  std::lock_guard lock(store().mutex);
  bool chosen = store().source(index) != std::string_view("default");
  return chosen ? std::stoi(store().value(index)) : available_cores();
}

}  // namespace tempra::config
