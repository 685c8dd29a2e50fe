// What the commands print of the machine and the process, as text or as JSON.
#pragma once

#include <vector>

#include "tempra/tempra.hpp"

namespace tempra::cli {

/// The devices, and then each back end with its libraries. With JSON those go to stderr.
void print_devices(bool json);
void print_checks(const std::vector<PluginCheck>& checks, bool json);
void print_settings(bool json);

}  // namespace tempra::cli
