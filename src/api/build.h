#pragma once

#include "engine.h"
#include "onnx/import.h"

namespace tempra::api {

using Import = std::function<ir::Graph(const onnx::ImportOptions&)>;

/// `import` gives the model's graph; it is called once the options have been found good.
std::shared_ptr<Engine::Impl> build_engine(const Import& import, const BuildOptions& options,
                                           const std::string& name);

}  // namespace tempra::api
