// The parts of an ONNX file that the importer reads. Strings and data are views of the file.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/file.h"
#include "tempra/tensor.hpp"

namespace tempra::onnx {

struct GraphProto;

struct AttributeProto {
  std::string_view name;
  std::string_view reference;  ///< Within a function: the caller's attribute to take.
  /// A single number is held as a list of one.
  std::vector<int64_t> ints;
  std::vector<double> reals;
  std::string_view text;
  std::vector<std::string_view> texts;
  std::optional<std::string_view> tensor;  ///< A TensorProto, still encoded.
  std::optional<std::string_view> type;    ///< A TypeProto, still encoded.
  std::shared_ptr<GraphProto> graph;
};

struct NodeProto {
  std::string name;  ///< Made up where the file has none.
  std::string_view type;
  std::string_view domain;  ///< Empty for ONNX's own.
  std::string_view overload;
  std::vector<std::string_view> inputs;  ///< One that is left out is empty.
  std::vector<std::string_view> outputs;
  std::vector<AttributeProto> attributes;
  std::string_view encoded;

  /// "Relu", or "com.example.Op".
  std::string full_type() const;
};

struct DimProto {
  std::optional<int64_t> value;
  std::string_view name;
};

struct ValueProto {
  std::string_view name;
  bool is_tensor = false;  ///< A plain one. For the next two, the rest describes what they hold.
  bool is_sequence = false;
  bool is_optional = false;
  int64_t dtype = 0;
  std::optional<std::vector<DimProto>> shape;
};

struct GraphProto {
  std::vector<NodeProto> nodes;
  std::map<std::string_view, std::string_view> initializers;  ///< TensorProtos, still encoded.
  std::vector<ValueProto> inputs;
  std::vector<ValueProto> outputs;
};

struct FunctionProto {
  GraphProto body;
  std::vector<AttributeProto> defaults;
  int64_t opset = 0;
};

struct ModelProto {
  int64_t opset = 0;
  std::map<std::string_view, int64_t> opsets;  ///< Of the other domains.
  GraphProto graph;
  std::map<std::string, FunctionProto> functions;

  /// The model's own function that `node` calls, or null.
  const FunctionProto* function(const NodeProto& node) const;
};

/// `what` names the bytes in errors.
ModelProto parse_model(std::string_view bytes, std::string_view what);

/// Reads a TypeProto. The dtype is 0 for a type that is not made of tensors, such as a map.
ValueProto parse_type(std::string_view bytes);
/// A TensorProto as a tensor of strings, or nothing if it holds numbers.
std::optional<Tensor> read_strings(std::string_view encoded);

/// The dtype with this number in ONNX. One that Tempra lacks is an error.
DType to_dtype(int64_t number);

/// Decodes TensorProtos.
class TensorReader {
 public:
  /// For bytes that belong to the caller: tensors are copies, and external data is an error.
  TensorReader() = default;
  /// The same, with external data in `folder`.
  explicit TensorReader(std::filesystem::path folder) : folder_(std::move(folder)) {}
  /// For the model at `path`, which is mapped as `file`.
  TensorReader(std::filesystem::path path, std::shared_ptr<MappedFile> file)
      : path_(std::move(path)), file_(std::move(file)) {}

  Tensor read(std::string_view encoded);

 private:
  std::shared_ptr<MappedFile> open_external(std::string_view location);

  std::filesystem::path folder_;
  std::filesystem::path path_;
  std::shared_ptr<MappedFile> file_;
  std::map<std::string_view, std::shared_ptr<MappedFile>> external_;
};

}  // namespace tempra::onnx
