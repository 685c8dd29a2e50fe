// A region's epilogue as functions for an own kernel to call on its results.
#pragma once

#include <optional>
#include <string>

#include "cuda/recipe.h"

namespace tempra::cuda {

/// The anchor's result is seen as a matrix whose columns are the last axis of result_order, and is
/// finished `lanes` columns at a time. The source defines:
///
///     PARAMETERS, ARGUMENTS   the kernel's trailing parameters (see GeneratedArguments), and names
///     Fetched                 registers for the loads that can be issued early
///     fetch(fetched, row, column, ARGUMENTS)
///     finish(values, fetched, row, column, ARGUMENTS)
struct Epilogue {
  /// Whether the region's epilogue can go `lanes` columns at a time.
  static bool fits(const ir::Graph& graph, const ir::Node& anchor, int lanes);
  Epilogue(const sdk::Region& region, const ir::Node& anchor, int lanes);

  std::string source;  ///< It opens with the generator's prelude.
  std::vector<ir::ValueId> buffers;
  int fetched_registers = 0;
};

}  // namespace tempra::cuda
