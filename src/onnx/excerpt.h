// Some of a model's nodes as an ONNX model of their own.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "tempra/engine.hpp"

namespace tempra::onnx {

struct Excerpt {
  std::string model;
  TensorMap inputs;
};

/// The values that these tensors of the model have in one run.
using Evaluate = std::function<std::vector<Tensor>(const std::vector<std::string>& names)>;

/// Its inputs have the shapes of that run. What depends on no input's values is an initializer.
/// Fails as unsupported unless `nodes` name some of the main graph's, with no subgraphs.
Excerpt make_excerpt(std::string_view model, const std::vector<std::string>& nodes,
                     const Evaluate& evaluate);

}  // namespace tempra::onnx
