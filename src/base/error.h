#pragma once

#include <fmt/core.h>

#include <string>
#include <string_view>

#include "tempra/error.hpp"

namespace tempra {

[[noreturn]] void fail_with(ErrorCode code, fmt::string_view format, fmt::format_args args);

/// Throws an Error. A message says what was expected, what was found and what to do.
template <typename... Args>
[[noreturn]] void fail(ErrorCode code, fmt::format_string<const Args&...> format,
                       const Args&... args) {
  fail_with(code, format, fmt::make_format_args(args...));
}

/// A user's text in single quotes, with control characters escaped, for use in a message.
std::string quote(std::string_view text);

/// `text(item)` for each item, with `separator` between them.
template <typename Items, typename ToText>
std::string join(const Items& items, std::string_view separator, ToText text) {
  std::string result;
  std::string_view before;
  for (const auto& item : items) {
    result.append(before).append(text(item));
    before = separator;
  }
  return result;
}

template <typename Items>
std::string join(const Items& items, std::string_view separator) {
  return join(items, separator, [](const auto& item) { return fmt::format("{}", item); });
}

}  // namespace tempra
