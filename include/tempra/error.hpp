#pragma once

#include <stdexcept>
#include <string>
#include <utility>

#include "tempra/export.h"

namespace tempra {

/// What went wrong. The numbers are stable: they cross the plugin ABI as its status.
enum class ErrorCode {
  invalid_argument = 1,  ///< A wrong option, setting, input name, dtype, shape or index.
  invalid_model = 2,     ///< The ONNX model is malformed.
  unsupported = 3,       ///< The model is valid, but needs something that Tempra lacks.
  invalid_engine = 4,    ///< The engine file is damaged or from a newer release.
  io = 5,                ///< A file could not be read or written.
  device = 6,            ///< The device is missing, unusable or has failed.
  out_of_memory = 7,     ///< A memory limit, or the memory itself, ran out.
  cancelled = 8,         ///< The caller's progress callback stopped the build.
  internal = 9,          ///< A fault in Tempra.
};

/// The one exception that Tempra throws.
class TEMPRA_API Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message, std::string node = {})
      : std::runtime_error(message), code_(code), node_(std::move(node)) {}

  ErrorCode code() const noexcept { return code_; }
  /// The ONNX node at fault, or empty. The message names it too.
  const std::string& node() const noexcept { return node_; }

 private:
  ErrorCode code_;
  std::string node_;
};

}  // namespace tempra
