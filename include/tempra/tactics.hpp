// What a program sees of a build's choice of tactics. docs/tactics.md describes it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "tempra/tensor.hpp"

namespace tempra {

/// How a tensor lies in memory, at the sizes that are being tuned.
struct TensorFormat {
  DType dtype = DType::float32;
  std::string layout;            ///< "plain" or "channels_last".
  std::vector<int64_t> shape;    ///< In the model's order of axes, whatever the layout.
  std::vector<int64_t> strides;  ///< In elements.
};

/// A layer of the engine. Its tensors are given in the plain layout; its weights are inputs too.
struct LayerInfo {
  std::string name;
  std::vector<std::string> nodes;  ///< ONNX names.
  std::vector<TensorFormat> inputs;
  std::vector<TensorFormat> outputs;
};

/// One way to run a layer: a tactic, with a layout for each tensor.
struct TacticCandidate {
  std::string tactic;
  std::string source;  ///< "own", "generated", or a library's name.
  uint64_t workspace = 0;
  std::optional<double> time_us;  ///< Absent where it was not timed.
  std::vector<TensorFormat> inputs;
  std::vector<TensorFormat> outputs;
};

struct TacticChoice {
  LayerInfo layer;
  TacticCandidate candidate;
};

/// Both are called on the thread that builds, and either may be empty. What they throw ends the
/// build and reaches its caller.
struct TacticSelector {
  /// Gives the places of the candidates that are allowed. The fastest of those wins.
  std::function<std::vector<size_t>(const LayerInfo&, const std::vector<TacticCandidate>&)> select;
  /// Is told the choice for each layer, once all are made.
  std::function<void(const std::vector<TacticChoice>&)> report;
};

}  // namespace tempra
