// Times runs as trtexec does, but by the host's clock.
#pragma once

#include "tempra/engine.hpp"
#include "trtexec_flags.h"

namespace tempra::cli {

/// Runs on every stream, prints the summary, and gives the outputs on the host.
TensorMap time_queries(const Engine& engine, const TensorMap& inputs, const TrtexecFlags& flags);

}  // namespace tempra::cli
