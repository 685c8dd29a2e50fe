#include "base/settings.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <numeric>
#include <set>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "base/threads.h"
#include "tempra/tensor.hpp"

namespace tempra {
namespace {

enum class Kind { boolean, integer, size, fraction, choice, device, path };

struct Setting {
  std::string_view name;
  Kind kind;
  std::string_view fallback;  ///< Empty where it is unset, or worked out by `default_of`.
  std::string_view help;
  std::string_view choices = {};  ///< Each with a comma after it.
  int64_t least = 0;
  int64_t most = 0;
};

constexpr Setting kSettings[] = {
    {"device", Kind::device, "", "The device for builds and loads that name none; unset, the best"},
    {"precision", Kind::choice, "",
     "The precision for builds that name none; unset, the model's own types",
     "fp64,fp32,tf32,fp16,bf16,"},
    {"max_threads", Kind::integer, "",
     "The most host threads in use; unset, OMP_NUM_THREADS, else the cores that the process may "
     "use",
     "", 1, 4096},
    {"threads_per_run", Kind::integer, "",
     "Host threads that one run may use, never more than max_threads; unset, max_threads", "", 1,
     4096},
    {"max_device_bytes", Kind::size, "0",
     "The most memory that all engines may hold on each device other than the host; 0 for no cap"},
    {"max_host_bytes", Kind::size, "0",
     "The most memory that all engines running on the host may hold, with all pinned staging; 0 "
     "for no cap"},
    {"memory_fraction", Kind::fraction, "0",
     "The share of a device's total memory to use; 0 for its free memory less the reserve"},
    {"memory_reserve", Kind::size, "",
     "Free memory to leave alone; unset, 225 MiB below 2 GiB free, else the larger of 300 MiB and "
     "6%"},
    {"allocator", Kind::choice, "pool",
     "With plain, each buffer is an allocation of its own, so that memory checkers see its ends",
     "pool,plain,"},
    {"plugin_path", Kind::path, "",
     "Folders, separated by colons, to search for back ends before the library's own"},
    {"graph_mode", Kind::choice, "auto",
     "Replay of captured graphs: off; segments, one for each run of capturable layers; auto, the "
     "same but for lone layers; whole, one graph or an error",
     "auto,off,segments,whole,"},
    {"stream_limit", Kind::integer, "4",
     "The most branches of a captured graph that run side by side; 1 runs every layer in turn", "",
     1, 16},
    {"cuda_pinned", Kind::boolean, "1",
     "Off, enqueued runs copy host arrays where they lie, with no staging in pinned memory"},
    {"allow_helpers", Kind::boolean, "1", "Off, builds use no cuDNN or oneDNN"},
    {"blas_fallback", Kind::boolean, "0", "On, builds use only Tempra's own matrix kernels"},
    {"fixed_tactic", Kind::integer, "",
     "Takes this candidate of every layer, counted from 0 and clamped to the last, unchecked", "",
     0, 1000000},
    {"cache_dir", Kind::path, "",
     "Where compiled kernels are kept; unset, tempra under XDG_CACHE_HOME or ~/.cache"},
    {"kernel_cache_limit", Kind::size, "1G", "The most disk space that compiled kernels may take"},
    {"dump", Kind::path, "", "A folder for the IR after each pass, and for generated kernels"},
    {"log_level", Kind::choice, "info", "The least severe lines to write to stderr",
     "error,warning,info,debug,"},
};
constexpr size_t kCount = std::size(kSettings);

std::string_view trim(std::string_view text) {
  size_t first = text.find_first_not_of(" \t\r\n");
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(" \t\r\n") - first + 1);
}

std::string shift_case(std::string_view text, char from, char to) {
  std::string result(text);
  for (char& c : result) {
    if (c >= from && c < from + 26) c = static_cast<char>(c - from + to);
  }
  return result;
}

std::string lower(std::string_view text) { return shift_case(text, 'A', 'a'); }
std::string variable(std::string_view name) { return "TEMPRA_" + shift_case(name, 'a', 'A'); }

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

bool is_among(const std::string& word, std::string_view list) {
  return word.find(',') == std::string::npos &&
         ("," + std::string(list)).find("," + word + ",") != std::string::npos;
}

std::string takes(const Setting& setting) {
  switch (setting.kind) {
    case Kind::boolean: return "on or off";
    case Kind::integer: return fmt::format("{} to {}", setting.least, setting.most);
    case Kind::size: return "a size such as 512M";
    case Kind::fraction: return "a number from 0 to 1";
    case Kind::device: return "a device such as cuda:1";
    case Kind::path: return "a path";
    case Kind::choice: break;
  }
  std::string words;
  for (char c : setting.choices.substr(0, setting.choices.size() - 1)) {
    words += c == ',' ? ", " : std::string(1, c);
  }
  return words.replace(words.rfind(", "), 2, " or ");
}

/// The plain form of a value, or nothing if it is bad.
std::optional<std::string> parse(const Setting& setting, std::string_view given) {
  std::string text(trim(given));
  if (text.empty() && setting.fallback.empty()) return text;
  switch (setting.kind) {
    case Kind::boolean:
      if (is_among(lower(text), "1,true,yes,on,")) return "1";
      if (is_among(lower(text), "0,false,no,off,")) return "0";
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
    case Kind::device:
      try {
        Device::parse(text);
        return text;
      } catch (const Error&) {
        break;
      }
    case Kind::path:
      if (text.find('\0') == std::string::npos) return text;
  }
  return std::nullopt;
}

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

std::string_view nearest(std::string_view name) {
  return std::min_element(kSettings, kSettings + kCount,
                          [&](const Setting& a, const Setting& b) {
                            return edit_distance(name, a.name) < edit_distance(name, b.name);
                          })
      ->name;
}

size_t position(std::string_view name) {
  return std::find_if(kSettings, kSettings + kCount,
                      [&](const Setting& setting) { return setting.name == name; }) -
         kSettings;
}

size_t known_position(std::string_view name) {
  if (size_t index = position(name); index < kCount) return index;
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
  };

  std::mutex mutex;
  std::array<Slot, kCount> slots;
  std::set<std::string> warned;

  Store() { read(); }

  /// Gives the first complaint, if any.
  std::string read() {
    std::string problem;
    for (size_t i = 0; i < kCount; ++i) {
      std::string name = variable(kSettings[i].name);
      std::string text = environment(name);
      auto value = trim(text).empty() ? "" : parse(kSettings[i], text);
      if (!value && !slots[i].given && problem.empty()) {
        problem = complaint(name, kSettings[i], text);
      }
      slots[i].from_environment = value.value_or("");
      slots[i].fallback = default_of(kSettings[i]);
    }
    return problem;
  }

  std::string value(size_t index) const {
    const Slot& slot = slots[index];
    std::string text = slot.given.value_or(slot.from_environment);
    if (!text.empty()) return text;
    return kSettings[index].name == "threads_per_run" ? value(position("max_threads"))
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

}  // namespace

uint64_t parse_size(std::string_view text) {
  if (auto size = read_size(text)) return *size;
  fail(ErrorCode::invalid_argument, "expected a size such as 512M, 4GiB or 2GB, found {}",
       quote(text));
}

namespace config {

void read_environment() {
  std::unique_lock lock(store().mutex);
  std::string problem = store().read();
  std::vector<std::string> unknown;
  constexpr std::string_view kPrefix = "TEMPRA_";
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    std::string name(*entry, std::strcspn(*entry, "="));
    if (!name.starts_with(kPrefix)) continue;
    std::string plain = lower(name.substr(kPrefix.size()));
    bool known = position(plain) < kCount && variable(plain) == name;
    if (!known && store().warned.insert(name).second) unknown.push_back(name);
  }
  lock.unlock();
  for (const std::string& name : unknown) {
    log_line(Severity::warning, "{} is not a setting; did you mean {}?", quote(name),
             variable(nearest(lower(name.substr(kPrefix.size())))));
  }
  if (!problem.empty()) throw Error(ErrorCode::invalid_argument, problem);
}

std::optional<std::string> find(std::string_view name) {
  size_t index = position(name);
  if (index == kCount) return std::nullopt;
  std::lock_guard lock(store().mutex);
  return store().value(index);
}

std::string text(std::string_view name) { return find(name).value(); }
int64_t integer(std::string_view name) { return number<int64_t>(text(name)).value(); }
double real(std::string_view name) { return number<double>(text(name)).value(); }

void set(std::string_view name, std::string_view value, const std::function<void()>& accept) {
  size_t index = known_position(name);
  auto held = parse(kSettings[index], value);
  if (!held) throw Error(ErrorCode::invalid_argument, complaint(name, kSettings[index], value));
  auto exchange = [&] {
    std::lock_guard lock(store().mutex);
    std::swap(store().slots[index].given, held);
  };
  exchange();
  try {
    if (accept) accept();
  } catch (...) {
    exchange();
    throw;
  }
}

void unset(std::string_view name) {
  size_t index = known_position(name);
  std::lock_guard lock(store().mutex);
  store().slots[index].given.reset();
}

std::vector<SettingInfo> list() {
  std::lock_guard lock(store().mutex);
  std::vector<SettingInfo> all;
  for (size_t i = 0; i < kCount; ++i) {
    all.push_back({std::string(kSettings[i].name), store().value(i), store().source(i),
                   std::string(kSettings[i].help)});
  }
  return all;
}

std::string manual_table() {
  return join(kSettings, "", [](const Setting& setting) {
    std::string_view fallback = setting.fallback.empty() ? "unset" : setting.fallback;
    if (setting.kind == Kind::boolean) fallback = fallback == "1" ? "on" : "off";
    return fmt::format("| `{}` | {} | {} | {} |\n", setting.name, takes(setting), fallback,
                       setting.help);
  });
}

int build_threads() {
  size_t index = position("max_threads");
  std::lock_guard lock(store().mutex);
  bool chosen = store().source(index) != std::string_view("default");
  return chosen ? number<int>(store().value(index)).value() : available_cores();
}

}  // namespace config
}  // namespace tempra
