#pragma once

#include <string_view>

namespace tempra {

/// For a file that people mistake for a model or an engine: what it is, and what to do. Else empty.
std::string_view describe_foreign(std::string_view bytes);

}  // namespace tempra
