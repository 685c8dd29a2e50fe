#pragma once

#include <fmt/core.h>

#include <string_view>

#include "tempra/settings.hpp"

namespace tempra {

using Severity = LogLevel;

/// Whether the `log_level` setting lets lines of this severity through.
bool logs(Severity severity);
/// Writes one line to stderr or the callback, from any thread. That may wait for Python's lock, so
/// the caller must hold none that an allocation or a destructor takes.
void log_text(Severity severity, std::string_view message);

template <typename... Args>
void log_line(Severity severity, fmt::format_string<const Args&...> format, const Args&... args) {
  if (logs(severity)) log_text(severity, fmt::vformat(format, fmt::make_format_args(args...)));
}

}  // namespace tempra
