// What lets an engine take new weights.
#pragma once

#include "plan/plan.h"
#include "tempra/tempra.hpp"

namespace tempra::builder {

/// For `Model::origin`: the options that shape the graph.
std::string write_origin(const BuildOptions& options);
BuildOptions read_origin(const std::string& origin);

/// Fails, naming the first difference, unless the two differ in their constants alone.
void require_same_architecture(const plan::Model& old, const plan::Model& fresh);

/// Whether the plans of one hold for the other as they are. They do not where a weight of one
/// element has changed, as those are part of the code, or where weights are shared differently.
bool can_share_plans(const plan::Model& old, const plan::Model& fresh);

}  // namespace tempra::builder
