#pragma once

#include <fmt/core.h>

#include <string_view>

namespace tempra {

enum class Severity { error, warning, info, debug };

/// Whether the `log_level` setting lets lines of this severity through.
bool logs(Severity severity);
/// Writes one line to stderr, from any thread.
void log_text(Severity severity, std::string_view message);

template <typename... Args>
void log_line(Severity severity, fmt::format_string<const Args&...> format, const Args&... args) {
  if (logs(severity)) log_text(severity, fmt::vformat(format, fmt::make_format_args(args...)));
}

}  // namespace tempra
