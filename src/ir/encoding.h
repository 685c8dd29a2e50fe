// Products of 8-bit operands, spelled in ordinary nodes.
//
// Such a product is a float32 matmul or conv of two decodings: casts from int8, uint8 or
// float8_e4m3fn that have the attribute `decodes`. A back end may multiply the bytes themselves,
// and one that ignores the attributes here gives the same results.
#pragma once

#include <array>
#include <optional>

#include "ir/builder.h"

namespace tempra::ir {

/// A cast to float32 that is never folded. Each layer that needs it reads the bytes itself.
ValueId decode(Builder& builder, ValueId codes);
bool is_decoding(const Node& node);

/// The code that is nearest to each float32, within the dtype's range. Its nodes have `encodes`.
ValueId encode(Builder& builder, ValueId steps, DType dtype);

/// A cast of a product of floats to a 16-bit type, which need not round unless it is stored.
ValueId cast_loosely(Builder& builder, ValueId x, DType dtype);

/// Whether a node of floats takes and gives whole numbers of up to 2^24, with no rounding. Such a
/// conv must add up its own terms, as the ways with fewer multiplications round.
bool is_exact(const Node& node);

/// The bytes that a matmul or conv multiplies, or nothing for any other node.
std::optional<std::array<ValueId, 2>> find_codes(const Graph& graph, const Node& node);
bool has_byte_product(const Graph& graph);

/// Whether the first of a region's two outputs is an encoding, as of the second.
bool encodes_beside(const Graph& graph);

}  // namespace tempra::ir
