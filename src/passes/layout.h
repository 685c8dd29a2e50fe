// Chains of views, and tensors of indices, as sums of strides.
#pragma once

#include <optional>
#include <vector>

#include "passes/rewriter.h"

namespace tempra::passes {

struct Piece {
  Dim size;
  Dim stride;
};

/// A number for each element of a tensor: its place in another tensor, or its value as an index.
/// Counting the elements in row-major order counts through the pieces, outermost first.
struct Layout {
  Shape shape;
  std::vector<Piece> pieces;
  Dim offset;

  using Axes = std::vector<std::vector<Piece>>;
  static Layout dense(const Shape& shape);
  static Layout of(const Axes& axes, Dim offset);

  /// The pieces of each axis, unless an axis ends in the middle of one that it does not divide.
  std::optional<Axes> axes() const;
  /// Where each axis has one stride. It is 0 for an axis of size 1.
  std::optional<Shape> strides() const;
  /// The layout of a view node's result, if this is its operand's.
  std::optional<Layout> through(const Node& view) const;
  /// The least and the greatest number, where the strides' signs are known.
  std::optional<std::pair<Dim, Dim>> range() const;
};

/// A value as elements of another.
struct View {
  Expr base;
  Layout layout;
  int nodes = 0;  ///< How many view nodes it stands for.
};

/// Follows view nodes as far back as they compose.
View trace_view(Expr x);
/// Spells a view in as few nodes as it can, if that is at most `most_nodes`.
std::optional<Expr> build_view(const View& view, int most_nodes = 8);

/// `x` with size 1 along the axes where it is known to repeat, so that it broadcasts to `x`.
Expr strip_broadcast(Expr x);

/// The values of an integer tensor, where they step evenly.
std::optional<Layout> index_layout(Expr x);
/// Values that are 0 or more exactly where the bool tensor `x`, a comparison of indices, is true.
std::optional<Layout> comparison_margin(Expr x);

}  // namespace tempra::passes
