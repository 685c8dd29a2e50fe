// The commands. Each throws to report a failure.
#pragma once

#include "arguments.h"

namespace tempra::cli {

void build_command(const Arguments& arguments);
void run_command(const Arguments& arguments);
void bench_command(const Arguments& arguments);
void check_command(const Arguments& arguments);
void inspect_command(const Arguments& arguments);
void serve_command(const Arguments& arguments);
void trtexec_command(const std::vector<std::string>& words);
void devices_command(const Arguments& arguments);
void config_command(const Arguments& arguments);

}  // namespace tempra::cli
