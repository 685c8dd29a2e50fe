#include "onnx/inputs.h"

#include <algorithm>
#include <cctype>
#include <map>

#include "base/dtype.h"
#include "base/error.h"
#include "onnx/compound.h"

namespace tempra::onnx {
namespace {

using ir::Ints;

int64_t guess_size(const ValueProto& input, size_t axis) {
  std::string name((*input.shape)[axis].name);
  for (char& c : name) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  auto mentions = [&](std::string_view word) { return name.find(word) != std::string::npos; };
  if (mentions("batch")) return 1;
  if (mentions("seq") || mentions("len")) return 128;
  if (axis == 0) return 1;
  if (input.shape->size() != 4) return input.shape->size() > 4 ? 32 : 128;
  bool channels_last = input.shape->back().value.value_or(5) <= 4;
  return axis == 1 && !channels_last ? 3 : 224;
}

/// The range that was given for one axis, checked against the model.
ir::Symbol given_range(const ValueProto& input, const ShapeRange& range, size_t axis) {
  ir::Symbol size{"", range.min[axis], range.opt[axis], range.max[axis]};
  if (size.lower < 0 || size.lower > size.typical || size.typical > size.upper ||
      size.upper > Dim::kUnbounded) {
    fail(ErrorCode::invalid_argument,
         "input {}: expected 0 <= min <= opt <= max <= {} on axis {}, found {}, {} and {}",
         quote(input.name), Dim::kUnbounded, axis, size.lower, size.typical, size.upper);
  }
  auto fixed = input.shape ? (*input.shape)[axis].value : std::nullopt;
  if (fixed && (size.lower != *fixed || size.upper != *fixed)) {
    fail(ErrorCode::invalid_argument,
         "input {}: the model fixes axis {} at {}, but the shapes given run from {} to {}",
         quote(input.name), axis, *fixed, shape_text(range.min), shape_text(range.max));
  }
  return size;
}

/// Makes one Dim for each dimension name.
class Declarer {
 public:
  Declarer(const GraphProto& graph, Inputs& inputs, ir::Symbols& symbols)
      : graph_(graph), inputs_(inputs), symbols_(symbols) {}

  Shape ranged(const ValueProto& input, const ShapeRange& range) {
    size_t rank = input.shape ? input.shape->size() : range.opt.size();
    for (const Ints* shape : {&range.min, &range.opt, &range.max}) {
      if (shape->size() == rank) continue;
      fail(ErrorCode::invalid_argument, "input {}: expected a shape of rank {}, found {}",
           quote(input.name), rank, shape_text(*shape));
    }
    Shape shape;
    for (size_t axis = 0; axis < rank; ++axis) {
      ir::Symbol size = given_range(input, range, axis);
      const Named& known = declare(input, axis, size);
      if (known.size.lower != size.lower || known.size.typical != size.typical ||
          known.size.upper != size.upper) {
        fail(ErrorCode::invalid_argument,
             "dimension {} is given as {}:{}:{} for input {}, but as {}:{}:{} for input {}",
             quote(known.size.name), known.size.lower, known.size.typical, known.size.upper,
             quote(known.input), size.lower, size.typical, size.upper, quote(input.name));
      }
      known.dim.collect_symbols(inputs_.ranged);
      shape.push_back(known.dim);
    }
    return shape;
  }

  Shape unranged(const ValueProto& input) {
    if (!input.shape && input.is_sequence) return {};
    if (!input.shape) {
      fail(ErrorCode::unsupported, "input {} has no rank in the model; give it a shape",
           quote(input.name));
    }
    Shape shape;
    for (size_t axis = 0; axis < input.shape->size(); ++axis) {
      auto fixed = (*input.shape)[axis].value;
      shape.push_back(fixed ? *fixed : declare(input, axis, {"", 0, guess_size(input, axis)}).dim);
    }
    return shape;
  }

 private:
  struct Named {
    Dim dim;
    ir::Symbol size;
    std::string_view input;
  };

  /// What the axis's name already stands for, else `size`.
  const Named& declare(const ValueProto& input, size_t axis, ir::Symbol size) {
    // What may be missing, or hold items of many sizes, can tie no other input down.
    bool shares = input.shape && input.is_tensor && !graph_.initializers.contains(input.name);
    std::string name(shares ? (*input.shape)[axis].name : "");
    size.name = name.empty() ? fmt::format("{}[{}]", input.name, axis) : name;
    auto [place, is_new] = named_.try_emplace({name.empty(), size.name});
    if (is_new) {
      place->second = {size.lower == size.upper ? size.lower : symbols_.add(size), size,
                       input.name};
    }
    return place->second;
  }

  const GraphProto& graph_;
  Inputs& inputs_;
  ir::Symbols& symbols_;
  std::map<std::pair<bool, std::string>, Named> named_;  ///< By whether the name is made up.
};

void collect_requirements(const ir::Graph& graph, std::vector<const ir::Node*>& nodes) {
  for (const ir::Node& node : graph.nodes) {
    if (node.op == ir::Op::require) nodes.push_back(&node);
    for (const auto& [name, value] : node.attributes) {
      if (const auto* body = std::get_if<ir::GraphPtr>(&value)) collect_requirements(**body, nodes);
    }
  }
}

/// Changes one symbol so that `zero` and all of `held` are 0, if one of a few values does that.
bool solve(const Dim& zero, const Shape& held, int id, const ir::Symbol& symbol, Ints& values) {
  int64_t original = values[id];
  int64_t excess = zero.evaluate(values);
  if (excess < -Dim::kUnbounded || excess > Dim::kUnbounded) excess = 0;
  Ints candidates = {original - excess, original + excess};
  constexpr int64_t kFarthest = 4096;
  for (int64_t step = 1; step <= kFarthest; ++step) {
    candidates.insert(candidates.end(), {original - step, original + step});
  }
  for (int64_t candidate : candidates) {
    if (candidate < std::max<int64_t>(symbol.lower, 1) || candidate > symbol.upper) continue;
    values[id] = candidate;
    auto holds = [&](const Dim& dim) { return dim.evaluate(values) == 0; };
    if (holds(zero) && std::all_of(held.begin(), held.end(), holds)) return true;
  }
  values[id] = original;
  return false;
}

Inputs declare(const GraphProto& graph, const Shapes& shapes, const std::vector<std::string>& feed,
               ir::Symbols& symbols) {
  Inputs inputs;
  std::set<std::string_view> names;
  for (const ValueProto& input : graph.inputs) {
    bool fed = std::count(feed.begin(), feed.end(), input.name) > 0;
    if (graph.initializers.contains(input.name) && !fed) continue;
    if (input.name.empty()) fail(ErrorCode::invalid_model, "an input has no name");
    if (!names.insert(input.name).second) {
      fail(ErrorCode::invalid_model, "two inputs are named {}", quote(input.name));
    }
    if (!input.is_tensor && input.dtype == 0) {
      fail(ErrorCode::unsupported,
           "input {} is not a tensor, or a sequence or optional of those, which is not supported",
           quote(input.name));
    }
    inputs.values.push_back(&input);
    try {
      inputs.types.push_back({element_type(input.dtype)});
    } catch (const Error& error) {
      fail(error.code(), "input {}: {}", quote(input.name), error.what());
    }
  }
  for (const std::string& name : feed) {
    if (names.contains(name) && graph.initializers.contains(name)) continue;
    fail(ErrorCode::invalid_argument,
         "{} is to be fed, but is not both an input and an initializer", quote(name));
  }
  for (const auto& [name, range] : shapes) {
    if (names.contains(name)) continue;
    fail(ErrorCode::invalid_argument, "a shape is given for {}, but the model's inputs are {}",
         quote(name), join(names, ", ", quote));
  }
  Declarer declarer(graph, inputs, symbols);
  for (bool ranged : {true, false}) {
    for (size_t i = 0; i < inputs.values.size(); ++i) {
      const ValueProto& input = *inputs.values[i];
      auto range = shapes.find(std::string(input.name));
      if (ranged != (range != shapes.end())) continue;
      inputs.types[i].shape =
          ranged ? declarer.ranged(input, range->second) : declarer.unranged(input);
    }
  }
  return inputs;
}

void collect_shapes(const ir::Graph& graph, std::vector<const Shape*>& shapes) {
  for (const ir::Value& value : graph.values) shapes.push_back(&value.type.shape);
  for (const ir::Node& node : graph.nodes) {
    for (const auto& [name, value] : node.attributes) {
      if (const auto* body = std::get_if<ir::GraphPtr>(&value)) collect_shapes(**body, shapes);
    }
  }
}

/// A size that depends on data is guessed at its largest, and a product of such guesses may fit no
/// memory. This lowers them until no tensor dwarfs those whose sizes are known.
void temper(const ir::Graph& graph, const std::vector<ir::Symbol>& table, Ints& values) {
  auto elements = [&](const Shape& shape) {
    double count = 1;
    for (const Dim& size : shape) count *= static_cast<double>(size.evaluate(values));
    return count;
  };
  std::vector<const Shape*> shapes;
  collect_shapes(graph, shapes);
  std::vector<std::pair<const Shape*, std::set<int>>> guessed;
  double most = 1 << 26;
  for (const Shape* shape : shapes) {
    std::set<int> ids;
    for (const Dim& size : *shape) size.collect_symbols(ids);
    std::erase_if(ids, [&](int id) { return !table[id].name.empty(); });
    if (ids.empty()) {
      most = std::max(most, 8 * elements(*shape));
    } else {
      guessed.emplace_back(shape, std::move(ids));
    }
  }
  for (const auto& [shape, ids] : guessed) {
    auto spare = [&](int id) { return values[id] - std::max<int64_t>(table[id].lower, 1); };
    while (elements(*shape) > most) {
      int id = std::ranges::max(ids, {}, spare);
      if (spare(id) <= 0) break;
      values[id] -= (spare(id) + 1) / 2;
    }
  }
}

void settle(const ir::Graph& graph, const std::set<int>& ranged, ir::Symbols& symbols) {
  std::vector<const ir::Node*> requirements;
  collect_requirements(graph, requirements);
  std::vector<ir::Symbol>& table = symbols.table;
  Ints values = symbols.typical();
  Shape held;
  for (const ir::Node* node : requirements) {
    const Dim& zero = node->dims("values")[0];
    std::set<int> ids;
    zero.collect_symbols(ids);
    std::erase_if(ids, [&](int id) { return ranged.contains(id); });
    bool holds = zero.evaluate(values) == 0;
    for (auto id = ids.rbegin(); !holds && id != ids.rend(); ++id) {
      holds = solve(zero, held, *id, table[*id], values);
    }
    if (holds) held.push_back(zero);
    bool always_checked = node >= graph.nodes.data() && node <= &graph.nodes.back();
    if (!holds && ids.empty() && always_checked) {
      const std::string& name = node->origins.at(0);
      throw Error(ErrorCode::invalid_argument,
                  fmt::format("the model cannot run at the opt shapes given: node {}: {}",
                              quote(name), node->text("message")),
                  name);
    }
  }
  temper(graph, table, values);
  for (size_t id = 0; id < table.size(); ++id) table[id].typical = values[id];
}

template <typename Body>
void in_profile(size_t index, Body body) {
  try {
    body();
  } catch (const Error& error) {
    throw Error(error.code(), fmt::format("profile {}: {}", index, error.what()), error.node());
  }
}

/// Ranges that span all the profiles, with the first one's opt.
Shapes span_profiles(const GraphProto& graph, const std::vector<Shapes>& profiles,
                     const std::vector<std::string>& feed) {
  auto names = [](const Shapes& shapes) {
    return shapes.empty()
               ? "no input"
               : join(shapes, ", ", [](const auto& entry) { return quote(entry.first); });
  };
  Shapes all = profiles[0];
  for (size_t i = 0; i < profiles.size(); ++i) {
    in_profile(i, [&] {
      ir::Symbols scratch;
      declare(graph, profiles[i], feed, scratch);
      auto same_name = [](const auto& a, const auto& b) { return a.first == b.first; };
      if (!std::equal(all.begin(), all.end(), profiles[i].begin(), profiles[i].end(), same_name)) {
        fail(ErrorCode::invalid_argument,
             "expected shapes for {}, as in the first, found them for {}", names(all),
             names(profiles[i]));
      }
      for (const auto& [name, range] : profiles[i]) {
        ShapeRange& whole = all.at(name);
        if (range.opt.size() != whole.opt.size()) {
          fail(ErrorCode::invalid_argument, "input {}: expected rank {}, as in the first, found {}",
               quote(name), whole.opt.size(), shape_text(range.opt));
        }
        for (size_t axis = 0; axis < range.opt.size(); ++axis) {
          whole.min[axis] = std::min(whole.min[axis], range.min[axis]);
          whole.max[axis] = std::max(whole.max[axis], range.max[axis]);
        }
      }
    });
  }
  return all;
}

}  // namespace

Inputs declare_inputs(const GraphProto& graph, const ImportOptions& options, ir::Symbols& symbols) {
  std::vector<Shapes> profiles = options.profiles;
  if (profiles.empty() || !options.shapes.empty())
    profiles.insert(profiles.begin(), options.shapes);
  if (profiles.size() == 1) return declare(graph, profiles[0], options.feed, symbols);
  Inputs inputs =
      declare(graph, span_profiles(graph, profiles, options.feed), options.feed, symbols);
  for (const Shapes& shapes : profiles) {
    std::map<int, ir::Symbol>& own = inputs.profiles.emplace_back();
    for (size_t i = 0; i < inputs.values.size(); ++i) {
      auto range = shapes.find(std::string(inputs.values[i]->name));
      for (size_t axis = 0; range != shapes.end() && axis < range->second.opt.size(); ++axis) {
        auto id = inputs.types[i].shape[axis].symbol_id();
        if (!id) continue;
        own[*id] = given_range(*inputs.values[i], range->second, axis);
        own[*id].name = symbols.table[*id].name;
      }
    }
  }
  return inputs;
}

void settle_sizes(const ir::Graph& graph, const Inputs& inputs) {
  ir::Symbols& symbols = *graph.symbols;
  settle(graph, inputs.ranged, symbols);
  for (size_t i = 0; i < inputs.profiles.size(); ++i) {
    ir::Symbols own{symbols.table};
    for (const auto& [id, symbol] : inputs.profiles[i]) own.table[id] = symbol;
    in_profile(i, [&] { settle(graph, inputs.ranged, own); });
    symbols.profiles.push_back(std::move(own.table));
  }
}

}  // namespace tempra::onnx
