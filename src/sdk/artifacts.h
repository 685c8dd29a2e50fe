// A tactic's compiled code as a list of byte strings.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace tempra::sdk {

std::string join_artifacts(const std::vector<std::string>& artifacts);
/// Removes the first artifact from `code`, and gives it.
std::string_view take_artifact(std::string_view& code);

}  // namespace tempra::sdk
