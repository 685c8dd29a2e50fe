#include "runtime/program.h"

#include <algorithm>

namespace tempra::runtime {
namespace {

using Kind = plan::Step::Kind;

std::set<int> symbols_of(const Shape& shape, std::set<int> ids = {}) {
  for (const Dim& dim : shape) dim.collect_symbols(ids);
  return ids;
}

struct Use {
  int segment = -1;  // Where it is made, if a layer makes it.
  Lifetime lifetime;
  bool escapes = false;
};

}  // namespace

Program::Program(const plan::Model& model, const plan::Plan& plan) {
  std::vector<Use> uses(plan.values.size());
  for (const plan::Block& block : plan.blocks) {
    auto& stages = blocks.emplace_back();
    auto begin_stage = [&] {
      stages.push_back({static_cast<int>(segments.size())});
      segments.emplace_back();
    };
    begin_stage();
    for (const plan::Step& step : block.steps) {
      Segment& segment = segments.back();
      int here = stages.back().segment;
      auto position = static_cast<int>(segment.layers.size());
      for (ValueId input : step.inputs) {
        ValueId root = plan.root(input);
        if (step.kind == Kind::launch && uses[root].segment == here) {
          uses[root].lifetime.last = position;
          continue;
        }
        uses[root].escapes = true;
        if (step.kind == Kind::launch && plan.values[root].weight < 0) {
          segment.arguments.push_back(root);
        }
      }
      if (step.kind == Kind::require) {
        segment.checks.push_back(&step);
      } else if (step.kind == Kind::launch) {
        for (ValueId output : step.outputs) uses[output] = {here, {position, position}};
        segment.layers.push_back(static_cast<int>(layers.size()));
        layers.push_back(&step);
      } else {
        stages.back().host = &step;
        begin_stage();
      }
    }
    for (ValueId output : block.outputs) uses[plan.root(output)].escapes = true;
  }

  std::set<int> given;
  for (ValueId input : plan.blocks[0].inputs) {
    given = symbols_of(plan.values[input].type.shape, std::move(given));
  }
  for (Segment& segment : segments) {
    std::set<int> ids;
    for (const plan::Step* check : segment.checks) check->zero.collect_symbols(ids);
    for (int layer : segment.layers) {
      ids.insert(layers[layer]->symbols.begin(), layers[layer]->symbols.end());
      for (ValueId output : layers[layer]->outputs) {
        (uses[output].escapes ? segment.results : segment.temporaries).push_back(output);
        if (!uses[output].escapes) segment.lifetimes.push_back(uses[output].lifetime);
      }
    }
    for (int i = 0; i < std::ssize(segment.layers); ++i) segment.lifetimes.push_back({i, i});
    segment.symbols.assign(ids.begin(), ids.end());
    segment.ranged = std::all_of(ids.begin(), ids.end(), [&](int id) {
      return given.contains(id) && model.graph.symbols->table[id].upper < Dim::kUnbounded;
    });
    auto& arguments = segment.arguments;
    std::sort(arguments.begin(), arguments.end());
    arguments.erase(std::unique(arguments.begin(), arguments.end()), arguments.end());
  }

  std::set<ValueId> taken;
  for (ValueId output : plan.blocks[0].outputs) {
    bool sized = symbols_of(plan.values[output].type.shape, given).size() == given.size();
    ValueId root = plan.root(output);
    sized_by_inputs.push_back(sized);
    written_in_place.push_back(sized && uses[root].segment >= 0 && taken.insert(root).second);
  }
}

}  // namespace tempra::runtime
