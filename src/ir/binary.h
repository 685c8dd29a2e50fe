// The IR's binary form, in which regions cross the plugin ABI and graphs lie in engine files. It
// is protocol-buffer wire format; binary.cpp lists the fields. Operators, attributes and dtypes go
// by name or ONNX number, so adding one changes nothing that was written before.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "ir/graph.h"

namespace tempra::ir {

/// Keeps a tensor's bytes elsewhere and gives a number for them, or nothing to have them inline.
using StoreTensor = std::function<std::optional<uint64_t>(const Tensor& tensor)>;
using FetchTensor = std::function<Tensor(uint64_t number)>;

/// Equal graphs give equal bytes.
std::string to_binary(const Graph& graph, const StoreTensor& store = {});
/// Checks all that it reads, as a Builder does.
Graph from_binary(std::string_view bytes, const FetchTensor& fetch = {});
/// Bytes that are equal for graphs that differ only in typical sizes. `bytes` must be a sound
/// graph.
std::string without_typical(std::string_view bytes);

}  // namespace tempra::ir
