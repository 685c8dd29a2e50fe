#include "base/log.h"

#include <cstdio>
#include <memory>
#include <mutex>
#include <string>

#include "base/settings.h"

namespace tempra {
namespace {

using Callback = std::shared_ptr<const std::function<void(LogLevel, std::string_view)>>;

struct Sink {
  std::mutex mutex;
  Callback callback;
};

/// Never destroyed: engines may outlive static destructors.
Sink& sink() {
  static auto* const sink = new Sink;
  return *sink;
}

}  // namespace

void set_log_callback(std::function<void(LogLevel, std::string_view)> callback) {
  Callback held =
      callback ? std::make_shared<Callback::element_type>(std::move(callback)) : nullptr;
  std::lock_guard lock(sink().mutex);
  sink().callback.swap(held);
}

bool logs(Severity severity) {
  std::string level = config::text("log_level");
  if (level == "error") return severity == Severity::error;
  if (level == "warning") return severity <= Severity::warning;
  return level == "debug" || severity <= Severity::info;
}

void log_text(Severity severity, std::string_view message) {
  if (!logs(severity)) return;
  std::unique_lock lock(sink().mutex);
  Callback callback = sink().callback;
  lock.unlock();
  try {
    if (callback) return (*callback)(severity, message);
  } catch (...) {
    // Destructors and plugins log too, so the line goes to stderr instead.
  }
  constexpr const char* kLabels[] = {"error: ", "warning: ", "", "debug: "};
  std::string line = fmt::format("tempra: {}{}\n", kLabels[static_cast<int>(severity)], message);
  std::fwrite(line.data(), 1, line.size(), stderr);
}

}  // namespace tempra
