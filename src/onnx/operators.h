// The list of all operators that the importer lowers.
#pragma once

#include <span>
#include <string_view>

#include "onnx/call.h"

namespace tempra::onnx {

/// The table at the end of one ops_*.cpp file. Tables may share a title in the manual.
struct Family {
  std::string_view title;
  std::span<const Lowering> (*operators)();
};

std::span<const Family> families();

/// Null for an operator that is not supported.
const Lowering* find_lowering(const NodeProto& node);

}  // namespace tempra::onnx
