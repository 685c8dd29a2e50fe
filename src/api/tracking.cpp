// Reports of what is tracked: on demand, now and then, and at exit.
#include "base/tracking.h"

#include <unistd.h>

#include <condition_variable>
#include <mutex>
#include <nlohmann/json.hpp>
#include <thread>

#include "base/error.h"
#include "base/file.h"
#include "base/log.h"
#include "base/settings.h"
#include "device/limits.h"
#include "runtime/trace.h"
#include "settings.h"

namespace tempra {
namespace {

using Json = nlohmann::ordered_json;

Json describe(const tracking::Tally& tally) {
  return {{"live", tally.live},
          {"peak", tally.peak},
          {"live_bytes", tally.live_bytes},
          {"peak_bytes", tally.peak_bytes},
          {"made", tally.made}};
}

Json describe(const tracking::Object& object) {
  return {{"id", object.id},       {"kind", name(object.kind)},
          {"what", object.what},   {"bytes", object.bytes},
          {"layer", object.layer}, {"stack", tracking::describe(object.made)}};
}

std::string to_json(const tracking::Snapshot& snapshot) {
  Json report = {{"kinds", Json::object()},
                 {"layers", Json::object()},
                 {"live", Json::array()},
                 {"deleted", Json::array()},
                 {"operations", snapshot.operations}};
  for (const auto& [kind, tally] : snapshot.kinds)
    report["kinds"][std::string(name(kind))] = describe(tally);
  for (const auto& [layer, tally] : snapshot.layers) report["layers"][layer] = describe(tally);
  for (const tracking::Object& object : snapshot.live) report["live"].push_back(describe(object));
  for (const tracking::Object& object : snapshot.deleted) {
    report["deleted"].emplace_back(describe(object))["deleted_by"] =
        tracking::describe(object.deleted);
  }
  return report.dump(-1, ' ', false, Json::error_handler_t::replace);
}

void save(const tracking::Snapshot& snapshot) {
  static std::atomic<int> count = 0;
  std::filesystem::path folder = config::text("snapshot_dir");
  try {
    if (!folder.empty())
      write_scratch_file(folder / fmt::format("tempra-{}-{}.json", getpid(), ++count),
                         to_json(snapshot));
  } catch (const Error& error) {
    log_line(Severity::warning, "a snapshot is lost: {}", error.what());
  }
}

void log_tallies(const tracking::Snapshot& snapshot) {
  std::string text = join(snapshot.kinds, "; ", [](const auto& entry) {
    const tracking::Tally& tally = entry.second;
    return fmt::format("{} {} of {} (at most {} of {})", tally.live, name(entry.first),
                       device::bytes_text(tally.live_bytes), tally.peak,
                       device::bytes_text(tally.peak_bytes));
  });
  log_line(Severity::info, "alive: {}", text.empty() ? "nothing" : text);
}

/// Objects that are alike and came the same way are listed once.
void log_leaks(const tracking::Snapshot& snapshot) {
  std::map<std::tuple<std::string, std::string, tracking::Stack>, std::pair<uint64_t, uint64_t>>
      groups;
  for (const tracking::Object& object : snapshot.live) {
    auto& [count, bytes] = groups[{object.layer, object.what, object.made}];
    ++count;
    bytes += object.bytes;
  }
  if (groups.empty()) return log_line(Severity::info, "leak report: nothing is alive at exit");
  std::string text;
  for (const auto& [key, sum] : groups) {
    const auto& [layer, what, stack] = key;
    text += fmt::format("\n  {} x {}: {}{}", sum.first, what, device::bytes_text(sum.second),
                        layer.empty() ? "" : ", from layer " + quote(layer));
    for (const std::string& frame : tracking::describe(stack)) text += "\n      " + frame;
  }
  log_line(Severity::warning, "leak report: {} alive at exit{}", snapshot.live.size(), text);
}

/// A thread that runs while anything is tracked.
class Reporter {
 public:
  void pace(std::chrono::seconds interval) {
    std::lock_guard lock(mutex_);
    if (std::exchange(interval_, interval) == interval) return;
    changed_.notify_all();
    if (interval.count() > 0 && !running_) std::thread([this] { serve(); }).detach();
    running_ = running_ || interval.count() > 0;
  }

 private:
  void serve() {
    std::unique_lock lock(mutex_);
    for (auto interval = interval_; interval.count() > 0; interval = interval_) {
      if (changed_.wait_for(lock, interval, [&] { return interval_ != interval; })) continue;
      lock.unlock();
      tracking::Snapshot snapshot = tracking::snapshot();
      log_tallies(snapshot);
      save(snapshot);
      lock.lock();
    }
    running_ = false;
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::chrono::seconds interval_{0};
  bool running_ = false;
};

// Tensors can be made before any call that reads the settings.
[[gnu::constructor]] void at_start() { api::refresh_tracking(); }

// This comes after the program's own static destructors.
[[gnu::destructor]] void at_exit() {
  runtime::write_trace();
  if (!tracking::is_on()) return;
  tracking::Snapshot snapshot = tracking::snapshot();
  save(snapshot);
  if (config::is_on("detect_leaks")) log_leaks(snapshot);
}

}  // namespace

void api::refresh_tracking() {
  static auto* const reporter = new Reporter;
  tracking::refresh();
  reporter->pace(std::chrono::seconds(tracking::is_on() ? config::integer("report_interval") : 0));
}

std::string tracking_report() {
  api::refresh_settings();
  return to_json(tracking::snapshot());
}

}  // namespace tempra
