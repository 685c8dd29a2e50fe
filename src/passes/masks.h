// Turns the ways in which models hide attention scores into the attention node's one mask.
#pragma once

#include <optional>
#include <vector>

#include "passes/rewriter.h"

namespace tempra::passes {

struct MaskStep {
  /// In the scores' shape. It is added, or with a `fill` says which scores are not replaced by
  /// that.
  Expr mask;
  std::optional<double> fill;
  double factor = 1;  ///< What the scores are scaled by afterwards.
};

struct Mask {
  std::optional<Expr> value;  ///< In the smallest shape, and bool where that is exact.
  bool causal = false;
  bool may_hide_rows = false;  ///< Whether a row of scores may become all -inf.
};

/// For scores of shape [batch, heads, m, n]. Nothing if no mask does what the steps do.
std::optional<Mask> combine_masks(std::vector<MaskStep> steps, const Shape& scores);

}  // namespace tempra::passes
