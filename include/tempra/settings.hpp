#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "tempra/export.h"

namespace tempra {

struct SettingInfo {
  std::string name;
  std::string value;
  std::string source;  ///< "api", "environment" or "default".
  std::string description;
};

/// Every process-wide setting with its current value.
TEMPRA_API std::vector<SettingInfo> settings();

/// Changes a setting, from any thread. It takes precedence over `TEMPRA_<NAME>`.
TEMPRA_API void set_setting(std::string_view name, std::string_view value);

/// Reads a size such as "4G", "512 MiB" or "2GB". K, M, G, KiB, MiB and GiB are powers of 1024;
/// KB, MB and GB are powers of 1000.
TEMPRA_API uint64_t parse_size(std::string_view text);

enum class LogLevel { error, warning, info, debug };

/// Sends the log to `callback` in place of stderr; an empty one sends it back. Any thread may call
/// it, several at once. It must not call Tempra.
TEMPRA_API void set_log_callback(std::function<void(LogLevel, std::string_view)> callback);

/// In JSON, what the `track` settings have recorded. docs/diagnostics.md describes it.
TEMPRA_API std::string tracking_report();

}  // namespace tempra
