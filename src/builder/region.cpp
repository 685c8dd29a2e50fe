#include "builder/region.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "builder/layers.h"
#include "device/host_layers.h"
#include "ir/binary.h"
#include "plan/checksum.h"
#include "runtime/engine.h"

namespace tempra::builder {
namespace {

using ir::Op;
using ir::ValueId;

/// Adds a node without its origins. Views in a row merge, so that layouts cancel.
ValueId add_node(ir::Builder& builder, const ir::Node& node, std::vector<ValueId> inputs,
                 ir::Attributes attributes) {
  ir::Node copy{node.op, node.fn, std::move(inputs), std::move(attributes)};
  if (node.op == Op::transpose) return builder.transpose(copy.inputs[0], copy.ints("perm"));
  if (node.op == Op::reshape) return builder.reshape(copy.inputs[0], copy.dims("shape"));
  return builder.add(std::move(copy), {})[0];
}

ir::Type permuted(const ir::Type& type, const ir::Ints& perm) {
  ir::Type result{type.dtype, {}};
  for (int64_t axis : perm) result.shape.push_back(type.shape[axis]);
  return result;
}

/// Walks depth first from the root, so the order of the source's nodes leaves no trace.
class Extractor {
 public:
  Extractor(const ir::Graph& source, ValueId root, const ValueTest& stored, const ValueTest& last)
      : source_(source), root_(root), stored_(stored), last_(last), builder_(source.symbols) {}

  Piece run() && {
    ValueId result = visit(root_);
    if (is_last(root_)) result = builder_.transpose(result, channels_last(builder_.rank(result)));
    builder_.output(result);
    piece_.graph = std::move(builder_).finish();
    std::sort(piece_.nodes.begin(), piece_.nodes.end());
    return std::move(piece_);
  }

 private:
  bool is_last(ValueId value) const { return last_ && last_(value); }

  ValueId visit(ValueId value) {
    if (const Tensor* tensor = source_.constant(value)) {
      if (tensor->size() == 1) return builder_.constant(*tensor);
      piece_.inputs.push_back(value);
      return builder_.input(source_.type(value), "constant");
    }
    if (auto found = seen_.find(value); found != seen_.end()) return found->second;
    ValueId result = value != root_ && stored_(value) ? read(value) : compute(value);
    return seen_[value] = result;
  }

  ValueId read(ValueId value) {
    piece_.inputs.push_back(value);
    const ir::Type& type = source_.type(value);
    if (!is_last(value)) return builder_.input(type);
    ir::Ints perm = channels_last(type.rank());
    return builder_.transpose(builder_.input(permuted(type, perm)), ir::inverse(perm));
  }

  ValueId compute(ValueId value) {
    const ir::Node& node = *source_.producer(value);
    piece_.nodes.push_back(source_.values[value].node);
    std::vector<ValueId> inputs;
    for (ValueId input : node.inputs) inputs.push_back(visit(input));
    return add_node(builder_, node, std::move(inputs), node.attributes);
  }

  const ir::Graph& source_;
  ValueId root_;
  const ValueTest& stored_;
  const ValueTest& last_;
  ir::Builder builder_;
  Piece piece_;
  std::unordered_map<ValueId, ValueId> seen_;
};

Shape substituted(Shape shape, const std::function<Dim(int)>& symbol) {
  for (Dim& dim : shape) {
    if (!dim.is_constant()) dim = dim.substitute(symbol);
  }
  return shape;
}

/// Symbols keep their order, so every size keeps its spelling.
ir::Graph renumber(const ir::Graph& graph, std::vector<int>& symbols) {
  std::set<int> ids;
  for (ValueId input : graph.inputs) {
    for (const Dim& dim : graph.shape(input)) dim.collect_symbols(ids);
  }
  for (const ir::Node& node : graph.nodes) ir::collect_symbols(graph, node, ids);
  symbols.assign(ids.begin(), ids.end());

  ir::Builder builder;
  std::map<int, Dim> renamed;
  for (int id : symbols) {
    ir::Symbol symbol = graph.symbols->table[id];
    symbol.name.clear();
    renamed[id] = builder.symbols().add(symbol);
  }
  auto symbol = [&](int id) { return renamed.at(id); };
  std::vector<ValueId> inputs;
  for (size_t i = 0; i < graph.inputs.size(); ++i) {
    const ir::Type& type = graph.type(graph.inputs[i]);
    inputs.push_back(
        builder.input({type.dtype, substituted(type.shape, symbol)}, graph.input_names[i]));
  }
  for (ValueId output : splice(builder, graph, inputs, symbol)) builder.output(output);
  return std::move(builder).finish();
}

/// Barred where the constraints exclude it from every layer.
Option fresh_option(const device::Tactic& tactic, const Constraints& constraints) {
  Option option{tactic, {tactic.name}};
  if (!constraints.allows_source(tactic.source)) {
    option.bar(Option::Bar::withdrawn,
               fmt::format("its source, {}, is switched off", tactic.source));
  } else if (constraints.deterministic && (tactic.flags & TEMPRA_TACTIC_DETERMINISTIC) == 0) {
    option.bar(Option::Bar::unsuited, "it is not deterministic");
  } else if (!constraints.tensor_cores && (tactic.flags & TEMPRA_TACTIC_TENSOR_CORES) != 0) {
    option.bar(Option::Bar::withdrawn, "it may use tensor cores, and tensor_cores is off");
  }
  return option;
}

}  // namespace

ir::Ints channels_last(int rank) {
  ir::Ints perm(rank);
  std::iota(perm.begin(), perm.end(), 0);
  std::rotate(perm.begin() + 1, perm.begin() + 2, perm.end());
  return perm;
}

Piece extract(const ir::Graph& graph, ValueId root, const ValueTest& stored,
              const ValueTest& last) {
  return Extractor(graph, root, stored, last).run();
}

bool is_alias(const ir::Graph& graph) {
  if (graph.inputs.size() != 1) return false;
  for (const ir::Node& node : graph.nodes) {
    if (node.op == Op::reshape) continue;
    if (node.op != Op::transpose) return false;
    ir::Ints moved = node.ints("perm");
    std::erase_if(moved, [&](int64_t axis) { return graph.shape(node.inputs[0])[axis] == 1; });
    if (!std::is_sorted(moved.begin(), moved.end())) return false;
  }
  return graph.type(graph.inputs[0]).size() == graph.type(graph.outputs[0]).size();
}

std::vector<ValueId> splice(ir::Builder& builder, const ir::Graph& graph,
                            const std::vector<ValueId>& arguments,
                            const std::function<Dim(int)>& symbol) {
  auto rule = [&](ir::Builder& into, const ir::Graph&, const ir::Node& node,
                  const std::vector<ValueId>& inputs) {
    ir::Attributes attributes = node.attributes;
    for (auto& [name, value] : attributes) {
      if (auto* shape = std::get_if<Shape>(&value)) *shape = substituted(*shape, symbol);
    }
    return std::optional(std::vector{add_node(into, node, inputs, std::move(attributes))});
  };
  return ir::inline_graph(builder, graph, arguments, rule);
}

void Option::bar(Bar kind, std::string why) {
  if (kind <= barred) return;
  barred = kind;
  why_barred = std::move(why);
}

std::vector<Option*> Region::ranked() {
  bool fallbacks = !has_more_than_fallbacks();
  std::vector<Option*> all;
  for (Option& option : options) {
    if (option.usable() && option.result.time_us && option.tactic.is_fallback() == fallbacks) {
      all.push_back(&option);
    }
  }
  std::stable_sort(all.begin(), all.end(), [](const Option* a, const Option* b) {
    return a->result.time_us < b->result.time_us;
  });
  return all;
}

Option* Region::best() {
  std::vector<Option*> all = ranked();
  for (Option* option : all) {
    if (option->tactic.name == preferred) return option;
  }
  return all.empty() ? nullptr : all[0];
}

void Region::untune() {
  winner = -1;
  tuned = false;
}

void Region::drop_losers() {
  for (Option& option : options) {
    if (option.checked || &option - options.data() == winner) continue;
    option.kernel.reset();
    option.code.reset();
  }
}

bool Region::viable() const {
  return std::any_of(options.begin(), options.end(), [](const Option& x) { return x.usable(); });
}

bool Region::has_more_than_fallbacks() const {
  return std::any_of(options.begin(), options.end(),
                     [](const Option& x) { return x.usable() && !x.tactic.is_fallback(); });
}

namespace {

/// For a region that has no time: that of writing its output, at 10 GB/s.
double guess_time(const ir::Graph& graph) {
  const ir::Type& type = graph.type(graph.outputs[0]);
  auto bytes = static_cast<double>(dtype_size(type.dtype));
  for (int64_t size : evaluate(type.shape, graph.symbols->typical()))
    bytes *= static_cast<double>(std::max<int64_t>(size, 0));
  return bytes / 1e4;
}

}  // namespace

double Region::cost() const {
  constexpr double kNever = 1e12;  // Finite, so that sums and differences still compare.
  if (winner < 0) return kNever;
  const Option& chosen = options[winner];
  double least = chosen.result.time_us.value_or(guess_time(graph));
  for (const Option& option : options) {
    if (!option.usable() || option.tactic.is_fallback() != chosen.tactic.is_fallback()) continue;
    least = std::min(least, option.result.time_us.value_or(least));
  }
  return least;
}

std::string Region::summary() const {
  constexpr size_t kMostShown = 12;
  std::vector<std::string_view> names;
  for (const ir::Node& node : graph.nodes) {
    if (node.op != Op::constant && !ir::is_view(node.op)) names.push_back(node.name());
  }
  if (names.size() > kMostShown) {
    names.resize(kMostShown);
    names.emplace_back("...");
  }
  auto type = [&](ValueId value) { return graph.type(value).text(); };
  return fmt::format("{}: {} -> {}", names.empty() ? "copy" : join(names, " "),
                     join(graph.inputs, ", ", type), join(graph.outputs, ", ", type));
}

std::string Region::failures() const {
  if (options.empty()) return "it lists none";
  return join(options, "; ", [](const Option& option) {
    return fmt::format("{}: {}", option.tactic.name, option.objection());
  });
}

RegionTable::RegionTable(device::Device& device, uint32_t flags, const Tuning& tuning)
    : device_(device),
      flags_(flags |
             (runtime::fingerprint(device, tuning.portable).portable ? TEMPRA_REGION_PORTABLE : 0)),
      threads_(tuning.threads),
      layers_(std::make_unique<Layers>(*this, tuning)) {}

RegionTable::~RegionTable() = default;

plan::Fingerprint RegionTable::target() const {
  return runtime::fingerprint(device_, (flags_ & TEMPRA_REGION_PORTABLE) != 0);
}

bool RegionTable::offer_host(int id) {
  if (device_.id().is_host() || !regions_[id].options.empty()) return false;
  std::vector<device::Tactic> tactics = device::list_host_tactics(describe(regions_[id]));
  for (int copy : find(regions_[id].binary)) {
    regions_[copy].on_host = true;
    for (const device::Tactic& tactic : tactics) {
      regions_[copy].options.push_back(fresh_option(tactic, layers_->constraints()));
    }
  }
  return !tactics.empty();
}

Use RegionTable::add(const ir::Graph& graph, std::vector<int> weights, const std::string& layer) {
  Use use;
  Region region{renumber(graph, use.symbols), {}, layer, std::move(weights)};
  region.binary = ir::to_binary(region.graph);
  if (auto found = ids_.find(region.binary); found != ids_.end()) {
    use.region = found->second[0];
    return use;
  }
  region.digest = plan::digest(region.binary);
  try {
    for (device::Tactic& tactic : device_.list_tactics(describe(region))) {
      region.options.push_back(fresh_option(tactic, layers_->constraints()));
    }
  } catch (const Error& error) {
    if (error.code() != ErrorCode::unsupported) {
      fail(error.code(), "layer {} ({}): {}", quote(layer), region.summary(), error.what());
    }
  }
  use.region = static_cast<int>(regions_.size());
  ids_[regions_.emplace_back(std::move(region)).binary] = {use.region};
  return use;
}

int RegionTable::copy(int id, const std::string& layer) {
  const Region& original = regions_[id];
  Region region{original.graph, original.binary, layer, original.weights};
  region.digest = original.digest;
  region.on_host = original.on_host;
  for (const Option& option : original.options) {
    region.options.push_back(fresh_option(option.tactic, layers_->constraints()));
  }
  regions_.push_back(std::move(region));
  return ids_.at(original.binary).emplace_back(static_cast<int>(regions_.size()) - 1);
}

std::vector<int> RegionTable::find(std::string_view binary) const {
  auto found = ids_.find(binary);
  return found == ids_.end() ? std::vector<int>() : found->second;
}

}  // namespace tempra::builder
