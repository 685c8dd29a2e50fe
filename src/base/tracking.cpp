#include "base/tracking.h"

#include <cxxabi.h>
#include <dlfcn.h>
#include <execinfo.h>

#include <algorithm>
#include <cstdlib>
#include <deque>
#include <mutex>

#include "base/error.h"
#include "base/settings.h"

namespace tempra::tracking {
namespace {

constexpr std::string_view kNames[] = {"tensors",    "buffers", "contexts",  "shape_cache",
                                       "plan_cache", "views",   "operations"};

struct Records {
  std::atomic<int> depth = 0;
  std::atomic<size_t> history = 0;

  std::mutex mutex;  // Guards the rest.
  uint64_t last_id = 0;
  std::map<uint64_t, Object> live;
  std::deque<Object> deleted;
  Snapshot totals;
};

/// Never destroyed: tracked objects may outlive static destructors.
Records& records() {
  static auto* const records = new Records;
  return *records;
}

thread_local const std::string* current_layer = nullptr;

[[gnu::noinline]] Stack take_stack() {
  constexpr int kOwnFrames = 2;
  if (records().depth == 0) return {};
  Stack stack(records().depth + kOwnFrames);
  int count = backtrace(stack.data(), static_cast<int>(stack.size()));
  return {stack.begin() + std::min(count, kOwnFrames), stack.begin() + count};
}

template <typename Change>
void tally(const Object& object, Change change) {
  change(records().totals.kinds[object.kind]);
  if (!object.layer.empty()) change(records().totals.layers[object.layer]);
}

}  // namespace

std::string_view name(Kind kind) { return kNames[static_cast<int>(kind)]; }

void refresh() {
  std::vector<std::string> asked = config::split(config::text("track"), ',');
  bool all = config::is_on("detect_leaks");
  uint32_t bits = 0;
  for (int kind = 0; kind < static_cast<int>(Kind::views); ++kind) {
    if (all || std::ranges::count(asked, kNames[kind]) > 0) bits |= 1 << kind;
  }
  if (config::is_on("track_views")) bits |= 1 << static_cast<int>(Kind::views);
  if (config::is_on("track_operations")) bits |= 1 << static_cast<int>(Kind::operations);
  records().depth = static_cast<int>(config::integer("stack_depth"));
  records().history = config::is_on("track_deletions") ? config::integer("deletion_history") : 0;
  active = bits;
}

uint64_t Life::begin(Kind kind, uint64_t bytes, std::string what) {
  Object object{0, kind, bytes, std::move(what), current_layer ? *current_layer : "", take_stack()};
  std::lock_guard lock(records().mutex);
  tally(object, [&](Tally& sum) {
    ++sum.made;
    sum.peak = std::max(sum.peak, ++sum.live);
    sum.peak_bytes = std::max(sum.peak_bytes, sum.live_bytes += bytes);
  });
  uint64_t id = object.id = ++records().last_id;
  records().live.emplace(id, std::move(object));
  return id;
}

void Life::end(uint64_t id) {
  Records& all = records();
  size_t history = all.history;
  Stack stack = history > 0 ? take_stack() : Stack();
  std::lock_guard lock(all.mutex);
  Object object = std::move(all.live.extract(id).mapped());
  tally(object, [&](Tally& sum) {
    --sum.live;
    sum.live_bytes -= object.bytes;
  });
  object.deleted = std::move(stack);
  all.deleted.push_back(std::move(object));
  while (all.deleted.size() > history) all.deleted.pop_front();
}

const std::string* InLayer::enter(const std::string* layer) {
  return std::exchange(current_layer, layer);
}

void count_operation(const std::string& layer) {
  std::lock_guard lock(records().mutex);
  ++records().totals.operations[layer];
}

std::vector<std::string> describe(const Stack& stack) {
  std::vector<std::string> lines;
  for (void* frame : stack) {
    Dl_info place{};
    dladdr(frame, &place);
    std::string line = fmt::format("{}+{:#x}", place.dli_fname != nullptr ? place.dli_fname : "",
                                   static_cast<char*>(frame) - static_cast<char*>(place.dli_fbase));
    if (place.dli_sname != nullptr) {
      char* plain = abi::__cxa_demangle(place.dli_sname, nullptr, nullptr, nullptr);
      std::string_view function = plain != nullptr ? plain : place.dli_sname;
      line = fmt::format("{} in {}", function.substr(0, function.find_first_of("([")), line);
      std::free(plain);
    }
    lines.push_back(std::move(line));
  }
  return lines;
}

Snapshot snapshot() {
  std::lock_guard lock(records().mutex);
  Snapshot now = records().totals;
  for (const auto& entry : records().live) now.live.push_back(entry.second);
  now.deleted.assign(records().deleted.begin(), records().deleted.end());
  return now;
}

}  // namespace tempra::tracking
