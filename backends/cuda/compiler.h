#pragma once

#include <string>

#include "sdk/backend.h"

namespace tempra::cuda {

/// Machine code for `source` on a GPU of this compute capability (90 for 9.0), from NVRTC or from
/// the cache on disk. It needs no GPU.
std::string compile_kernel(const std::string& source, int capability, bool portable = false);
/// Warns once if the driver cannot keep what it compiles from PTX.
void check_driver_cache();
sdk::LibraryDescription describe_nvrtc();

/// Where the cache is empty, starts to load NVRTC in the background.
void expect_kernels();

/// 32 hexadecimal digits.
std::string digest(std::string_view bytes);

}  // namespace tempra::cuda
