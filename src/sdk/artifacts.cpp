#include "sdk/artifacts.h"

#include <cstdint>
#include <cstring>

#include "base/error.h"

namespace tempra::sdk {

std::string join_artifacts(const std::vector<std::string>& artifacts) {
  std::string code;
  for (const std::string& artifact : artifacts) {
    uint64_t size = artifact.size();
    code.append(reinterpret_cast<const char*>(&size), sizeof size).append(artifact);
  }
  return code;
}

std::string_view take_artifact(std::string_view& code) {
  uint64_t size = 0;
  if (code.size() >= sizeof size) std::memcpy(&size, code.data(), sizeof size);
  if (code.size() < sizeof size || size > code.size() - sizeof size) {
    fail(ErrorCode::invalid_engine, "a layer's compiled code is cut short");
  }
  std::string_view artifact = code.substr(sizeof size, size);
  code.remove_prefix(sizeof size + size);
  return artifact;
}

}  // namespace tempra::sdk
