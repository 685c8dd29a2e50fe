// A builder that adds no node whose result it can compute or has already.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "ir/builder.h"

namespace tempra::reference {

/// Folds constants, turns arithmetic on sizes into `dims` nodes, and merges equal nodes.
class FoldingBuilder : public ir::Builder {
 public:
  /// The most elements in a list of sizes.
  static constexpr int64_t kSmall = 64;

  /// A result is folded if it has at most `growth_limit` elements, or no more than its operands.
  /// A broadcast stays one, unless it makes a list of sizes.
  explicit FoldingBuilder(std::shared_ptr<ir::Symbols> symbols, int64_t growth_limit = kSmall);
  FoldingBuilder(FoldingBuilder&& other) noexcept;
  ~FoldingBuilder() override;

  std::vector<ir::ValueId> add(ir::Node node, const std::vector<ir::Type>& declared) override;

  /// The elements of a small integer or bool tensor that depends on sizes alone.
  std::optional<Shape> known(ir::ValueId value) const;

  /// 1 where a < b, else 0. It knows that no tensor's size is negative.
  Dim less(const Dim& a, const Dim& b) const;

 private:
  struct Seen;
  struct Before {
    bool operator()(const Dim& a, const Dim& b) const { return Dim::order(a, b) < 0; }
  };

  std::optional<ir::ValueId> fold(const ir::Node& node);
  std::optional<ir::ValueId> fold_constants(const ir::Node& node, const ir::Type& type);
  std::optional<Shape> fold_sizes(const ir::Node& node, const ir::Type& type) const;
  std::optional<Dim> apply(ir::Opcode fn, const Shape& operands, DType result) const;

  int64_t growth_limit_;
  std::unique_ptr<Seen> seen_;
  std::set<Dim, Before> sizes_;  ///< Those whose bounds do not show that they are natural.
};

}  // namespace tempra::reference
