// The process-wide settings. One table, in settings.cpp, defines them all. A value comes from the
// API, else from TEMPRA_<NAME>, else from the default. All of this is safe from any thread.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tempra/settings.hpp"

namespace tempra::config {

/// Reads the environment again. A bad value is an error, and an unknown name gets one warning.
/// Each call of the public API that depends on settings starts with this.
void read_environment();

/// The value in its plain form: numbers and sizes in decimal, booleans as 0 or 1.
std::optional<std::string> find(std::string_view name);
std::string text(std::string_view name);
int64_t integer(std::string_view name);
double real(std::string_view name);

/// Where `accept` throws, having seen the new value, the old one comes back.
void set(std::string_view name, std::string_view value, const std::function<void()>& accept = {});
/// Forgets what `set` gave.
void unset(std::string_view name);

std::vector<SettingInfo> list();
/// The rows of the manual's table, in Markdown.
std::string manual_table();

/// Threads for compiling and packing, which OMP_NUM_THREADS does not hold back.
int build_threads();

}  // namespace tempra::config
