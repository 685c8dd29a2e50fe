#include "base/log.h"

#include <cstdio>
#include <string>

#include "base/settings.h"

namespace tempra {

bool logs(Severity severity) {
  std::string level = config::text("log_level");
  if (level == "error") return severity == Severity::error;
  if (level == "warning") return severity <= Severity::warning;
  return level == "debug" || severity <= Severity::info;
}

void log_text(Severity severity, std::string_view message) {
  if (!logs(severity)) return;
  constexpr const char* kLabels[] = {"error: ", "warning: ", "", "debug: "};
  std::string line = fmt::format("tempra: {}{}\n", kLabels[static_cast<int>(severity)], message);
  std::fwrite(line.data(), 1, line.size(), stderr);
}

}  // namespace tempra
