// Writing files whole.
#pragma once

#include <string>
#include <string_view>

namespace tempra::cli {

/// Where a file that is written to `path` must go, to leave a symbolic link in place.
std::string follow_links(const std::string& path);

/// A failure leaves any file already at `path` whole.
void write_file(const std::string& path, std::string_view bytes);

}  // namespace tempra::cli
