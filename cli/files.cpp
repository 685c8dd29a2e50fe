#include "files.h"

#include <fmt/core.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <filesystem>

#include "tempra/error.hpp"

namespace tempra::cli {

std::string follow_links(const std::string& path) {
  std::error_code absent;
  const std::filesystem::path linked = std::filesystem::canonical(path, absent);
  return absent ? path : linked.string();
}

void write_file(const std::string& path, std::string_view bytes) {
  const std::string target = follow_links(path);
  const std::string partial = fmt::format("{}.{}", target, getpid());
  std::FILE* file = std::fopen(partial.c_str(), "wbx");
  if (file != nullptr) {
    const bool written = std::fwrite(bytes.data(), 1, bytes.size(), file) == bytes.size();
    if (std::fclose(file) == 0 && written && std::rename(partial.c_str(), target.c_str()) == 0)
      return;
  }
  const int cause = errno;
  if (file != nullptr) std::remove(partial.c_str());
  throw Error(ErrorCode::io, fmt::format("cannot write '{}': {}", path, std::strerror(cause)));
}

}  // namespace tempra::cli
