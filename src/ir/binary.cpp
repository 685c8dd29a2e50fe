#include "ir/binary.h"

#include <cstring>
#include <protozero/pbf_reader.hpp>
#include <protozero/pbf_writer.hpp>

#include "base/dtype.h"
#include "base/error.h"
#include "base/limits.h"
#include "ir/builder.h"

namespace tempra::ir {
namespace {

using Reader = protozero::pbf_reader;
using Writer = protozero::pbf_writer;

constexpr int64_t kVersion = 1;
constexpr int kMaxNesting = 4 * kMostNesting;  // One operator may become several levels.

// Each message's fields. Values are numbered in the order of their definition, inputs first.
// Integers are sint64, and a Dim is its text.
struct ModuleField {
  enum { version = 1, symbol, graph, profile };
};
struct ProfileField {
  enum { symbol = 1 };
};
struct SymbolField {
  enum { name = 1, lower, typical, upper };
};
struct GraphField {
  enum { input = 1, node, output };
};
struct PortField {
  enum { name = 1, value, dtype, dim };
};  // An input, an output, or a type.
struct NodeField {
  enum { op = 1, input, attribute, declared, origin };
};
struct AttributeField {
  enum { name = 1, integer, real, text, dims, tensor, graph };
};
struct TensorField {
  enum { type = 1, bytes, stored };
};

std::string encode(const Symbol& symbol) {
  std::string bytes;
  Writer out(bytes);
  out.add_string(SymbolField::name, symbol.name);
  out.add_sint64(SymbolField::lower, symbol.lower);
  out.add_sint64(SymbolField::typical, symbol.typical);
  out.add_sint64(SymbolField::upper, symbol.upper);
  return bytes;
}

class Encoder {
 public:
  explicit Encoder(const StoreTensor& store) : store_(store) {}

  std::string graph(const Graph& graph) const {
    std::string bytes;
    Writer out(bytes);
    std::vector<int64_t> numbers(graph.values.size());
    int64_t defined = 0;
    for (size_t i = 0; i < graph.inputs.size(); ++i) {
      numbers[graph.inputs[i]] = defined++;
      out.add_message(GraphField::input, port(graph.type(graph.inputs[i]), graph.input_names[i]));
    }
    for (const Node& node : graph.nodes) {
      Writer fields(out, GraphField::node);
      fields.add_string(NodeField::op, node.name().data(), node.name().size());
      for (ValueId input : node.inputs) fields.add_sint64(NodeField::input, numbers[input]);
      for (const auto& [name, value] : node.attributes) {
        fields.add_message(NodeField::attribute, attribute(name, value));
      }
      for (ValueId output : node.outputs) {
        numbers[output] = defined++;
        if (is_host(node.op)) fields.add_message(NodeField::declared, port(graph.type(output)));
      }
      for (const std::string& origin : node.origins) fields.add_string(NodeField::origin, origin);
    }
    for (size_t i = 0; i < graph.outputs.size(); ++i) {
      Writer fields(out, GraphField::output);
      fields.add_string(PortField::name, graph.output_names[i]);
      fields.add_sint64(PortField::value, numbers[graph.outputs[i]]);
    }
    return bytes;
  }

 private:
  static std::string port(const Type& type, const std::string& name = {}) {
    std::string bytes;
    Writer out(bytes);
    if (!name.empty()) out.add_string(PortField::name, name);
    out.add_sint64(PortField::dtype, static_cast<int64_t>(type.dtype));
    for (const Dim& dim : type.shape) out.add_string(PortField::dim, dim.text());
    return bytes;
  }

  std::string tensor(const Tensor& tensor) const {
    std::string bytes;
    Writer out(bytes);
    out.add_message(TensorField::type, port({tensor.dtype(), to_shape(tensor.shape())}));
    if (auto number = store_ ? store_(tensor) : std::nullopt) {
      out.add_uint64(TensorField::stored, *number);
    } else {
      out.add_bytes(TensorField::bytes, tensor.data<const char>(), tensor.byte_size());
    }
    return bytes;
  }

  std::string attribute(const std::string& name, const Attribute& value) const {
    std::string bytes;
    Writer out(bytes);
    out.add_string(AttributeField::name, name);
    if (const auto* integer = std::get_if<int64_t>(&value)) {
      out.add_sint64(AttributeField::integer, *integer);
    } else if (const auto* real = std::get_if<double>(&value)) {
      out.add_double(AttributeField::real, *real);
    } else if (const auto* text = std::get_if<std::string>(&value)) {
      out.add_string(AttributeField::text, *text);
    } else if (const auto* dims = std::get_if<Shape>(&value)) {
      out.add_message(AttributeField::dims, port({DType::int64, *dims}));
    } else if (const auto* data = std::get_if<Tensor>(&value)) {
      out.add_message(AttributeField::tensor, tensor(*data));
    } else {
      out.add_message(AttributeField::graph, graph(*std::get<GraphPtr>(value)));
    }
    return bytes;
  }

  const StoreTensor& store_;
};

[[noreturn]] void damaged(std::string_view what) {
  fail(ErrorCode::invalid_engine, "a stored graph is damaged: {}", what);
}

// protozero only asserts wire types, so each switch below goes by field and wire type together.
constexpr uint32_t varint(int field) { return field << 3; }
constexpr uint32_t fixed64(int field) { return field << 3 | 1; }
constexpr uint32_t delimited(int field) { return field << 3 | 2; }

class Decoder {
 public:
  explicit Decoder(const FetchTensor& fetch) : fetch_(fetch) {}

  Graph module(Reader in) {
    while (in.next()) {
      switch (in.tag_and_type()) {
        case varint(ModuleField::version):
          if (int64_t version = in.get_sint64(); version != kVersion) {
            fail(ErrorCode::invalid_engine,
                 "a graph is stored in version {}, and this release reads version {}", version,
                 kVersion);
          }
          break;
        case delimited(ModuleField::profile):
          symbols_->profiles.push_back(profile(in.get_message()));
          break;
        case delimited(ModuleField::symbol): symbols_->add(symbol(in.get_message())); break;
        case delimited(ModuleField::graph): return graph(in.get_message());
        default: in.skip();
      }
    }
    damaged("it has no nodes or outputs");
  }

  static Symbol symbol(Reader in) {
    Symbol symbol;
    while (in.next()) {
      switch (in.tag_and_type()) {
        case delimited(SymbolField::name): symbol.name = in.get_string(); break;
        case varint(SymbolField::lower): symbol.lower = in.get_sint64(); break;
        case varint(SymbolField::typical): symbol.typical = in.get_sint64(); break;
        case varint(SymbolField::upper): symbol.upper = in.get_sint64(); break;
        default: in.skip();
      }
    }
    if (symbol.lower > symbol.upper) damaged("a size has an empty range");
    if (symbol.lower < -Dim::kUnbounded || symbol.upper > Dim::kUnbounded)
      damaged("a size has a range of over 32 bits");
    return symbol;
  }

 private:
  struct Port {
    std::string name;
    int64_t value = -1;
    Type type;
  };

  std::vector<Symbol> profile(Reader in) const {
    std::vector<Symbol> own;
    while (in.next(ProfileField::symbol, protozero::pbf_wire_type::length_delimited)) {
      const Symbol& added = own.emplace_back(symbol(in.get_message()));
      if (own.size() > symbols_->table.size()) damaged("a profile has too many sizes");
      const Symbol& whole = symbols_->table[own.size() - 1];
      if (added.lower < whole.lower || added.upper > whole.upper) damaged("a profile is too wide");
    }
    return own;
  }

  Port port(Reader in) const {
    Port port;
    while (in.next()) {
      switch (in.tag_and_type()) {
        case delimited(PortField::name): port.name = in.get_string(); break;
        case varint(PortField::value): port.value = in.get_sint64(); break;
        case varint(PortField::dtype): {
          auto dtype = dtype_from_number(in.get_sint64());
          if (!dtype) damaged("a dtype is unknown");
          port.type.dtype = *dtype;
          break;
        }
        case delimited(PortField::dim): {
          auto view = in.get_view();
          std::string_view text(view.data(), view.size());
          port.type.shape.push_back(Dim::parse(text, [&](int id) { return symbols_->dim(id); }));
          break;
        }
        default: in.skip();
      }
    }
    return port;
  }

  Tensor tensor(Reader in) const {
    Type type;
    while (in.next()) {
      switch (in.tag_and_type()) {
        case delimited(TensorField::type): type = port(in.get_message()).type; break;
        case delimited(TensorField::bytes): {
          auto bytes = in.get_view();
          Ints shape = evaluate(type.shape);
          if (bytes.size() != element_count(shape) * dtype_size(type.dtype)) {
            damaged("a tensor's size does not match its shape");
          }
          Tensor result(type.dtype, shape);
          std::memcpy(result.data(), bytes.data(), bytes.size());
          return result;
        }
        case varint(TensorField::stored): {
          if (!fetch_) damaged("a tensor's bytes are missing");
          Tensor result = fetch_(in.get_uint64());
          if (Type{result.dtype(), to_shape(result.shape())} != type) {
            damaged("a weight's type does not match its use");
          }
          return result;
        }
        default: in.skip();
      }
    }
    damaged("a tensor's bytes are missing");
  }

  void attribute(Reader in, Node& node) {
    std::string name;
    while (in.next()) {
      switch (in.tag_and_type()) {
        case delimited(AttributeField::name): name = in.get_string(); break;
        case varint(AttributeField::integer): node.set(name, in.get_sint64()); break;
        case fixed64(AttributeField::real): node.set(name, in.get_double()); break;
        case delimited(AttributeField::text): node.set(name, in.get_string()); break;
        case delimited(AttributeField::dims):
          node.set(name, port(in.get_message()).type.shape);
          break;
        case delimited(AttributeField::tensor): node.set(name, tensor(in.get_message())); break;
        case delimited(AttributeField::graph):
          node.set(name, std::make_shared<const Graph>(graph(in.get_message())));
          break;
        default: in.skip();
      }
    }
  }

  void node(Reader in, Builder& builder) {
    Node node;
    std::vector<Type> declared;
    while (in.next()) {
      switch (in.tag_and_type()) {
        case delimited(NodeField::op): {
          std::string name = in.get_string();
          if (auto op = op_from_name(name)) {
            node.op = *op;
          } else if (auto fn = opcode_from_name(name)) {
            node.fn = *fn;
          } else {
            fail(ErrorCode::unsupported, "the operator {} is from a newer release", quote(name));
          }
          break;
        }
        case varint(NodeField::input):
          node.inputs.push_back(value(in.get_sint64(), builder));
          break;
        case delimited(NodeField::attribute): attribute(in.get_message(), node); break;
        case delimited(NodeField::declared): declared.push_back(port(in.get_message()).type); break;
        case delimited(NodeField::origin): node.origins.push_back(in.get_string()); break;
        default: in.skip();
      }
    }
    builder.add(std::move(node), declared);
  }

  static ValueId value(int64_t number, const Builder& builder) {
    if (static_cast<uint64_t>(number) >= builder.graph().values.size()) {
      damaged("a value is used before it is defined");
    }
    return static_cast<ValueId>(number);
  }

  Graph graph(Reader in) {
    if (++nesting_ > kMaxNesting) damaged("its subgraphs are nested too deeply");
    Builder builder(symbols_);
    while (in.next()) {
      switch (in.tag_and_type()) {
        case delimited(GraphField::input): {
          Port input = port(in.get_message());
          builder.input(input.type, input.name);
          break;
        }
        case delimited(GraphField::node): node(in.get_message(), builder); break;
        case delimited(GraphField::output): {
          Port output = port(in.get_message());
          builder.output(value(output.value, builder), output.name);
          break;
        }
        default: in.skip();
      }
    }
    --nesting_;
    return std::move(builder).finish();
  }

  const FetchTensor& fetch_;
  std::shared_ptr<Symbols> symbols_ = std::make_shared<Symbols>();
  int nesting_ = 0;
};

}  // namespace

std::string to_binary(const Graph& graph, const StoreTensor& store) {
  std::string bytes;
  Writer out(bytes);
  out.add_sint64(ModuleField::version, kVersion);
  for (const Symbol& symbol : graph.symbols->table) {
    out.add_message(ModuleField::symbol, encode(symbol));
  }
  for (const std::vector<Symbol>& profile : graph.symbols->profiles) {
    std::string fields;
    for (const Symbol& symbol : profile) {
      Writer(fields).add_message(ProfileField::symbol, encode(symbol));
    }
    out.add_message(ModuleField::profile, fields);
  }
  out.add_message(ModuleField::graph, Encoder(store).graph(graph));
  return bytes;
}

Graph from_binary(std::string_view bytes, const FetchTensor& fetch) {
  try {
    return Decoder(fetch).module(Reader(bytes.data(), bytes.size()));
  } catch (const protozero::exception& error) {
    damaged(error.what());
  }
}

std::string without_typical(std::string_view bytes) {
  std::string rest;
  Writer out(rest);
  for (Reader in(bytes.data(), bytes.size()); in.next();) {
    if (in.tag_and_type() == delimited(ModuleField::symbol)) {
      Symbol symbol = Decoder::symbol(in.get_message());
      symbol.typical = 0;
      out.add_message(ModuleField::symbol, encode(symbol));
    } else if (in.tag_and_type() == delimited(ModuleField::graph)) {
      out.add_message(ModuleField::graph, in.get_view());
    } else {
      in.skip();
    }
  }
  return rest;
}

}  // namespace tempra::ir
