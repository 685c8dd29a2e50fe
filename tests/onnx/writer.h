// Writes small ONNX models. Each function gives encoded fields, which join with +.
#pragma once

#include <protozero/pbf_writer.hpp>
#include <string>
#include <vector>

#include "support/values.h"

namespace tempra::onnx::writer {

using Bytes = std::string;
using Names = std::vector<std::string>;

inline Bytes field(int number, const std::string& content) {
  Bytes bytes;
  protozero::pbf_writer(bytes).add_string(number, content);
  return bytes;
}

inline Bytes field(int number, int64_t value) {
  Bytes bytes;
  protozero::pbf_writer(bytes).add_int64(number, value);
  return bytes;
}

inline Bytes fields(int number, const Names& names) {
  return join(names, "", [&](const std::string& name) { return field(number, name); });
}

// The fields of a node.
inline Bytes named(const std::string& name) { return field(3, name); }
inline Bytes attribute(const std::string& name, int64_t value) {
  return field(5, field(1, name) + field(3, value));
}
inline Bytes text(const std::string& name, const std::string& value) {
  return field(5, field(1, name) + field(4, value));
}
inline Bytes subgraph(const std::string& name, const Bytes& graph) {
  return field(5, field(1, name) + field(6, graph));
}

// The fields of a graph.
inline Bytes node(const std::string& type, const Names& inputs, const Names& outputs,
                  const Bytes& more = "") {
  return field(1, fields(1, inputs) + fields(2, outputs) + field(4, type) + more);
}

/// Each size is a number or a name.
inline Bytes input(const std::string& name, DType dtype, const Names& sizes) {
  Bytes shape = join(sizes, "", [](const std::string& size) {
    return field(1, !size.empty() && size[0] <= '9' ? field(1, std::stoll(size)) : field(2, size));
  });
  return field(11, field(1, name) +
                       field(2, field(1, field(1, static_cast<int64_t>(dtype)) + field(2, shape))));
}

inline Bytes outputs(const Names& names) {
  return join(names, "", [](const std::string& name) { return field(12, field(1, name)); });
}

inline Bytes initializer(const std::string& name, DType dtype, const std::vector<int64_t>& shape,
                         const Bytes& data) {
  Bytes sizes = join(shape, "", [](int64_t size) { return field(1, size); });
  return field(5, sizes + field(2, static_cast<int64_t>(dtype)) + field(8, name) + data);
}

inline Bytes constant(const std::string& name, DType dtype, const std::vector<int64_t>& shape,
                      const testing::Numbers& values) {
  Tensor tensor = testing::make_tensor(dtype, shape, values);
  return initializer(name, dtype, shape, field(9, Bytes(tensor.data<char>(), tensor.byte_size())));
}

inline Bytes list(const std::string& name, const testing::Numbers& values) {
  return constant(name, DType::int64, {std::ssize(values)}, values);
}

inline Bytes model(const Bytes& graph) {
  return field(1, 8) + field(7, graph) + field(8, field(2, 17));
}

}  // namespace tempra::onnx::writer
