#pragma once

#include <string>

namespace tempra::cli {

/// The HTML of `inspect --html`. `inspection` is the JSON of `Engine::inspect`.
std::string make_page(const std::string& title, const std::string& inspection);

}  // namespace tempra::cli
