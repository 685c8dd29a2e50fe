// The rules of simplify. See Rule in rewriter.h.
#pragma once

#include <optional>

#include "passes/rewriter.h"

namespace tempra::passes {

/// Identities, views and broadcasts. These run in every pass.
std::optional<Expr> apply_local_rules(Expr x);

/// Multiplies the bytes themselves where a model dequantizes both operands of a product.
std::optional<Expr> multiply_codes(Expr x);
/// Expands the packed weights that a matmul does not read as they lie.
std::optional<Expr> expand_weights(Expr x);

/// GELU, softmax and the norms.
std::optional<Expr> recognize_composites(Expr x);
std::optional<Expr> recognize_attention(Expr x);

/// Runs a product with weights on its rows as they are stored, and permutes the result instead.
std::optional<Expr> order_rows(Expr x);
/// Folds scales and shifts for each channel into a product's weights and one bias.
std::optional<Expr> fold_weights(Expr x);
/// Makes the products of one operand with several weights into one.
std::optional<Expr> merge_products(Expr x);

}  // namespace tempra::passes
