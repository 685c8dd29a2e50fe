// Values and tables as people read them.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace tempra::cli {

/// Such as "512 B" or "1.5 GiB".
std::string format_bytes(uint64_t bytes);

/// Such as "1x3x224x224" or "scalar".
std::string format_shape(const std::vector<int64_t>& shape);

/// Escapes control characters, so that a name from a model cannot drive the terminal.
std::string printable(std::string_view text, bool keep_newlines = false);

using Table = std::vector<std::vector<std::string>>;

/// Prints aligned columns on stdout.
void print_table(const Table& rows);

}  // namespace tempra::cli
