#include "runtime/trace.h"

#include <unistd.h>

#include <chrono>
#include <mutex>
#include <nlohmann/json.hpp>
#include <vector>

#include "base/file.h"
#include "base/log.h"
#include "base/settings.h"

namespace tempra::runtime {
namespace {

constexpr size_t kMostEvents = 1'000'000;

struct Trace {
  std::mutex mutex;
  std::vector<std::pair<TraceEvent, pid_t>> events;  // Each with its thread.
  size_t written = 0;
};

Trace& trace() {
  static auto* const trace = new Trace;
  return *trace;
}

/// False if there is nothing new.
bool write_to(const std::string& path) {
  using Json = nlohmann::json;
  std::lock_guard lock(trace().mutex);
  if (std::exchange(trace().written, trace().events.size()) == trace().events.size()) return false;
  auto text = [](const std::string& name) {
    return Json(name).dump(-1, ' ', false, Json::error_handler_t::replace);
  };
  std::string lines;
  for (const auto& [event, thread] : trace().events) {
    lines += fmt::format(
        R"({}{{"name":{},"cat":{},"ph":"X","ts":{:.3f},"dur":{:.3f},"pid":{},"tid":{},"args":{{"tactic":{}}}}})",
        lines.empty() ? "\n" : ",\n", text(event.layer), text(event.device), event.start_us,
        event.duration_us, getpid(), thread, text(event.tactic));
  }
  AtomicFile file(path);
  file.write(R"({"traceEvents":[)");
  file.write(lines);
  file.write("\n]}\n");
  file.commit(false);
  return true;
}

}  // namespace

double trace_clock() {
  static const auto origin = std::chrono::steady_clock::now();
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - origin)
      .count();
}

void add_to_trace(TraceEvent event) {
  std::lock_guard lock(trace().mutex);
  if (trace().events.size() < kMostEvents) trace().events.emplace_back(std::move(event), gettid());
}

void write_trace() noexcept {
  try {
    std::string path = config::text("trace_file");
    if (write_to(path)) log_line(Severity::info, "the trace is in {}", path);
  } catch (const std::exception& error) {
    log_line(Severity::warning, "the trace is lost: {}", error.what());
  }
}

}  // namespace tempra::runtime
