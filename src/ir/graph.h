#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "base/dim.h"
#include "ir/ops.h"
#include "tempra/tensor.hpp"

namespace tempra::ir {

struct Graph;
using GraphPtr = std::shared_ptr<const Graph>;
using ValueId = int;
using NodeId = int;
using Ints = std::vector<int64_t>;

struct Type {
  DType dtype = DType::float32;
  Shape shape;

  int rank() const { return static_cast<int>(shape.size()); }
  Dim size() const { return product(shape); }
  /// "float32[s0,3]"
  std::string text() const;
  bool operator==(const Type&) const = default;
};

/// A size that is known only at run time, and fits 32 bits. Its id is its place in the table.
struct Symbol {
  std::string name;  ///< The model's name for it, or empty.
  int64_t lower = 0;
  int64_t typical = 1;  ///< The value to tune at.
  int64_t upper = Dim::kUnbounded;
};

/// A graph shares one table with its subgraphs and with the graphs rewritten from it.
struct Symbols {
  std::vector<Symbol> table;
  /// Where the sizes come in several profiles, each one's own start of the table. A run must lie
  /// within one of them; `table` spans them all, and has the first one's typical values.
  std::vector<std::vector<Symbol>> profiles;

  Dim add(Symbol symbol);
  Dim dim(int id) const;
  /// Sizes over another table of the same symbols, with this one's bounds.
  Shape adopt(Shape shape) const;
  Ints typical() const;
  /// At least 1: with no `profiles`, the table itself is one.
  int profile_count() const { return profiles.empty() ? 1 : static_cast<int>(profiles.size()); }
  const Symbol& in_profile(int profile, int id) const;
  /// The whole table as it is in one profile.
  Symbols in_profile(int profile) const;
  /// The model's name for the symbol, or "s<id>". For people, never for generated code.
  std::string name(int id) const;
};

/// Lists of plain integers are held as constant Dims.
using Attribute = std::variant<int64_t, double, std::string, Shape, Tensor, GraphPtr>;
using Attributes = std::vector<std::pair<std::string, Attribute>>;

struct Node {
  Op op = Op::map;
  Opcode fn = Opcode::cast;  ///< For a map node.
  std::vector<ValueId> inputs;
  Attributes attributes;  ///< Sorted by name.
  std::vector<ValueId> outputs;
  /// The ONNX nodes that this one came from; for a constant, the ONNX tensors.
  std::vector<std::string> origins;

  bool is(Opcode opcode) const { return op == Op::map && fn == opcode; }
  ValueId output() const { return outputs.at(0); }
  /// The opcode's name for a map node, else the operator's.
  std::string_view name() const;

  bool has(std::string_view name) const;
  // Attributes by name. One that is missing or of another kind is an error.
  int64_t integer(std::string_view name) const;
  double real(std::string_view name) const;
  const std::string& text(std::string_view name) const;
  const Shape& dims(std::string_view name) const;
  Ints ints(std::string_view name) const;
  const Tensor& tensor(std::string_view name = "value") const;
  const Graph& graph(std::string_view name) const;
  Reduction reduction() const;
  void set(std::string_view name, Attribute value);
};

struct Value {
  Type type;
  NodeId node = -1;  ///< Its producer; -1 for an input of the graph.
};

/// The name of each input of a region that is a weight.
constexpr const char* kWeightInput = "constant";

/// Nodes in an order in which they can run. Make one with a Builder.
struct Graph {
  std::shared_ptr<Symbols> symbols;
  std::vector<Value> values;
  std::vector<Node> nodes;
  std::vector<ValueId> inputs;
  std::vector<ValueId> outputs;  ///< Any values: inputs, constants and repeats too.
  std::vector<std::string> input_names;
  std::vector<std::string> output_names;

  const Type& type(ValueId value) const { return values[value].type; }
  const Shape& shape(ValueId value) const { return type(value).shape; }
  DType dtype(ValueId value) const { return type(value).dtype; }
  bool is_weight_input(size_t index) const { return input_names[index] == kWeightInput; }
  /// Null for an input.
  const Node* producer(ValueId value) const;
  /// The producer, if it is of this kind.
  const Node* producer(ValueId value, Op op) const;
  const Node* producer(ValueId value, Opcode fn) const;
  /// The tensor, where the value is a constant node's.
  const Tensor* constant(ValueId value) const;
  /// The element, where the value is a constant of one element or a view of one.
  std::optional<double> scalar(ValueId value) const;
};

/// For each value, the nodes that read it, once for each use. Being an output counts as node -1.
std::vector<std::vector<NodeId>> find_users(const Graph& graph);

/// Whether the test holds for a node of the graph or of a subgraph.
bool any_node(const Graph& graph, const std::function<bool(const Graph&, const Node&)>& test);

/// Adds the symbols in the node's attributes, subgraphs and result types to `ids`.
void collect_symbols(const Graph& graph, const Node& node, std::set<int>& ids);

/// Checks that values are defined before use, and that each type is what its node infers.
void verify(const Graph& graph);

}  // namespace tempra::ir
