#pragma once

#include <fmt/core.h>

#include <stdexcept>

namespace tempra::server {

/// A request's failure, with its HTTP status.
struct Refusal : std::runtime_error {
  template <typename... Args>
  Refusal(int status, fmt::format_string<const Args&...> format, const Args&... args)
      : std::runtime_error(fmt::vformat(format, fmt::make_format_args(args...))), status(status) {}

  int status;
};

}  // namespace tempra::server
