// What lets an engine take new weights.
#pragma once

#include "plan/plan.h"
#include "tempra/tempra.hpp"

namespace tempra::builder {

/// How a graph was made. Its text is `Model::origin`.
struct Origin {
  static Origin read(const std::string& text);
  std::string text() const;

  /// A node that is wider than was asked for.
  struct Kept {
    std::string name;
    std::string precision;
    std::string reason;
  };

  /// Only the shapes and the precisions are kept. Its own is the float one that the graph has.
  BuildOptions options;
  std::string architecture;  ///< `architecture_of` the graph as it was imported.
  bool boost = false;        ///< The setting precision_boost.
  bool calibrated = false;
  // For plan::inspect.
  std::string requested;        ///< The precision.
  std::optional<double> error;  ///< What auto reached.
  std::vector<Kept> kept;
};

/// A digest of the graph without the values of its constants.
std::string architecture_of(const ir::Graph& graph);

/// Fails, naming the first difference, unless the two differ in their weights alone. Their graphs
/// may differ all the same, as a bias of zeros, for one, is simplified away.
void require_same_architecture(const plan::Model& old, const plan::Model& fresh);

/// Whether the plans of one hold for the other as they are. They do not where a weight of one
/// element has changed, as those are part of the code, or where weights are shared differently.
bool can_share_plans(const plan::Model& old, const plan::Model& fresh);

}  // namespace tempra::builder
