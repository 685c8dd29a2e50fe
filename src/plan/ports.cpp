// A model's inputs and outputs as its user sees them.
#include <algorithm>

#include "base/error.h"
#include "plan/plan.h"

namespace tempra::plan {
namespace {

using ir::Port;

DimInfo describe(const Dim& dim, const ir::Symbols& symbols) {
  if (dim.is_constant()) return {"", dim.value(), dim.value(), dim.value()};
  std::set<int> ids;
  dim.collect_symbols(ids);
  bool bounded = std::all_of(ids.begin(), ids.end(),
                             [&](int id) { return symbols.table[id].upper < Dim::kUnbounded; });
  return {dim.text([&](int id) { return symbols.name(id); }), std::max<int64_t>(dim.lower(), 0),
          dim.evaluate(symbols.typical()), bounded ? std::optional(dim.upper()) : std::nullopt};
}

TensorInfo describe(const ir::Graph& graph, const Port& port, const ir::ValueId* parts) {
  using Form = Port::Form;
  TensorInfo info{port.name, port.dtype};
  info.ranked = port.ranked && port.form != Form::unranked;
  info.sequence = port.form != Form::tensor && port.form != Form::unranked;
  info.optional = port.optional;
  if (info.ranked && (port.form == Form::tensor || port.form == Form::stacked)) {
    const Shape& shape = graph.shape(parts[0]);
    for (size_t axis = info.sequence; axis + (port.dtype == DType::string) < shape.size(); ++axis) {
      info.shape.push_back(describe(shape[axis], *graph.symbols));
    }
  }
  for (int64_t size : port.sizes) {
    info.shape.push_back(size < 0 ? DimInfo{"", 0, 1} : DimInfo{"", size, size, size});
  }
  return info;
}

std::vector<TensorInfo> describe(const ir::Graph& graph, std::vector<Port> ports,
                                 const std::vector<ir::ValueId>& values,
                                 const std::vector<std::string>& names) {
  for (size_t i = 0, count = ports.empty() ? values.size() : 0; i < count; ++i) {
    ports.push_back({names[i], graph.dtype(values[i])});
  }
  std::vector<TensorInfo> all;
  const ir::ValueId* parts = values.data();
  for (const Port& port : ports) {
    if (port.form != Port::Form::random) all.push_back(describe(graph, port, parts));
    parts += port.parts;
  }
  return all;
}

/// Whether these parts, less that of an optional, are what ir/ports.h says.
bool is_laid_out(const Port& port, std::span<const ir::Type> parts) {
  int text = port.dtype == DType::string;
  auto holds = [&](const ir::Type& part, int least_rank) {
    return part.dtype == (text ? DType::uint16 : port.dtype) && part.rank() >= least_rank;
  };
  auto has_rows = [&](int rank) {
    return parts.size() == 2 && holds(parts[0], 1) && parts[1].dtype == DType::int64 &&
           parts[1].rank() == rank && parts[1].shape.back().is_constant() &&
           parts[1].shape.back().value() > text;
  };
  switch (port.form) {
    case Port::Form::tensor: return parts.size() == 1 && holds(parts[0], text);
    case Port::Form::stacked: return parts.size() == 1 && holds(parts[0], text + 1);
    case Port::Form::unranked: return has_rows(1);
    case Port::Form::packed: return has_rows(2);
    case Port::Form::list:
      return std::ranges::all_of(parts, [&](const ir::Type& part) { return holds(part, text); });
    case Port::Form::random: return parts.size() == 1 && parts[0] == ir::Type{DType::uint64, {2}};
  }
  return false;
}

bool are_laid_out(const ir::Graph& graph, const std::vector<Port>& ports,
                  const std::vector<ir::ValueId>& values) {
  std::vector<ir::Type> types;
  for (ir::ValueId value : values) types.push_back(graph.type(value));
  std::span<const ir::Type> rest = types;
  for (const Port& port : ports) {
    if (port.parts < 1 || port.parts > std::ssize(rest)) return false;
    if (port.optional && rest[port.parts - 1].rank() != 2) return false;
    if (!is_laid_out(port, rest.first(port.parts - port.optional))) return false;
    rest = rest.subspan(port.parts);
  }
  return rest.empty();
}

}  // namespace

std::vector<TensorInfo> Model::inputs() const {
  return describe(graph, ports.inputs, graph.inputs, graph.input_names);
}

std::vector<TensorInfo> Model::outputs() const {
  return describe(graph, ports.outputs, graph.outputs, graph.output_names);
}

std::string_view Model::hint_to_feed(const std::string& name) const {
  auto has_name = [&](const Weight& weight) { return std::ranges::count(weight.names, name) > 0; };
  return std::ranges::none_of(weights, has_name)
             ? ""
             : ". It is a constant, unless the engine is built with the option to feed it";
}

void validate_ports(const Model& model) {
  const ir::Ports& ports = model.ports;
  if (ports.inputs.empty() && ports.outputs.empty()) return;
  if (!are_laid_out(model.graph, ports.inputs, model.graph.inputs) ||
      !are_laid_out(model.graph, ports.outputs, model.graph.outputs)) {
    fail(ErrorCode::invalid_engine, "the model's ports do not match its graph");
  }
}

}  // namespace tempra::plan
