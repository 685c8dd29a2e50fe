// Reads an ONNX model and lowers it to the IR.
#pragma once

#include <cstddef>
#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "ir/graph.h"
#include "ir/ports.h"
#include "tempra/tempra.hpp"

namespace tempra::onnx {

/// By input name. A range also covers the other inputs that share its dimensions' names.
using Shapes = std::map<std::string, ShapeRange>;

struct ImportOptions {
  Shapes shapes;
  /// More sets of ranges for the same inputs, after `shapes` if there are any. A run must lie
  /// within one set.
  std::vector<Shapes> profiles;
  std::vector<std::string> feed;  ///< The initializers that stay inputs.
  std::filesystem::path data_folder;
  /// Receives the model's ports. Without it, a model that needs any is refused as unsupported.
  ir::Ports* ports = nullptr;
  std::vector<std::string> outputs;  ///< Values to give in place of the model's outputs.
};

/// Each size of each input is a constant or a bare symbol. The graph's constants keep the model's
/// files mapped.
ir::Graph import_file(const std::filesystem::path& path, const ImportOptions& options = {});

/// The graph does not refer to `bytes`.
ir::Graph import_bytes(std::span<const std::byte> bytes, const ImportOptions& options = {});

}  // namespace tempra::onnx
