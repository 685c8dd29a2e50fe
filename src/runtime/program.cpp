#include "runtime/program.h"

#include <algorithm>
#include <map>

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

void add_block(Program& program, const plan::Plan& plan, const plan::Block& block,
               std::vector<Use>& uses) {
  auto& stages = program.blocks.emplace_back();
  auto begin_stage = [&] {
    stages.push_back({static_cast<int>(program.segments.size())});
    program.segments.emplace_back();
  };
  begin_stage();
  for (const plan::Step& step : block.steps) {
    Segment& segment = program.segments.back();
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
      segment.layers.push_back(static_cast<int>(program.layers.size()));
      program.layers.push_back(&step);
    } else {
      stages.back().host = &step;
      begin_stage();
    }
  }
  for (ValueId output : block.outputs) uses[plan.root(output)].escapes = true;
}

/// Once all uses of its values are known.
void finish_segment(Segment& segment, const std::vector<const plan::Step*>& layers,
                    const std::vector<Use>& uses) {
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
  auto& arguments = segment.arguments;
  std::sort(arguments.begin(), arguments.end());
  arguments.erase(std::unique(arguments.begin(), arguments.end()), arguments.end());
}

std::vector<int> find_sole_readers(const plan::Plan& plan, const plan::Block& block, int layer) {
  std::map<ValueId, int> readers;
  auto note = [&](ValueId value, int reader) {
    auto [entry, is_first] = readers.try_emplace(plan.root(value), reader);
    if (!is_first) entry->second = -1;
  };
  for (const plan::Step& step : block.steps) {
    int reader = step.kind == Kind::launch ? layer++ : -1;
    for (ValueId input : step.inputs) note(input, reader);
  }
  for (ValueId output : block.outputs) note(output, -1);
  std::vector<int> found;
  for (ValueId input : block.inputs) found.push_back(readers.try_emplace(input, -1).first->second);
  return found;
}

std::vector<Profile> rank_profiles(const ir::Symbols& symbols, const std::vector<int>& given,
                                   const plan::Plan& plan) {
  std::vector<Profile> profiles(symbols.profile_count());
  std::vector<double> volumes(profiles.size(), 1);
  for (int point = 0; point < std::ssize(plan.points); ++point) {
    profiles[plan.points[point].profile].points.push_back(point);
  }
  for (int index = 0; index < std::ssize(profiles); ++index) {
    Profile& profile = profiles[index];
    profile.index = index;
    std::stable_sort(profile.points.begin(), profile.points.end(),
                     [&](int a, int b) { return plan.points[a].reach < plan.points[b].reach; });
    for (int id : given) {
      const ir::Symbol& symbol = symbols.in_profile(index, id);
      volumes[index] *= static_cast<double>(symbol.upper) - static_cast<double>(symbol.lower) + 1;
    }
  }
  std::erase_if(profiles, [](const Profile& profile) { return profile.points.empty(); });
  std::stable_sort(profiles.begin(), profiles.end(), [&](const Profile& a, const Profile& b) {
    return volumes[a.index] < volumes[b.index];
  });
  return profiles;
}

/// Ports go by their places, and the rest in their order, so that like sizes tend to meet.
std::vector<int> share_buffers(const plan::Plan& plan, const std::vector<Use>& uses) {
  std::vector<int> buffers(plan.values.size(), -1);
  for (int point = 0; point < std::ssize(plan.points); ++point) {
    int next = 0;
    auto number = [&](ValueId value) {
      if (buffers[value] < 0) buffers[value] = next++;
    };
    const plan::Block& main = plan.blocks[plan.points[point].block];
    for (ValueId input : main.inputs) number(input);
    for (ValueId output : main.outputs) number(plan.root(output));
    for (bool escapes : {true, false}) {
      for (ValueId value = plan.points[point].first_value; value < plan.end_value(point); ++value) {
        if (uses[value].escapes == escapes) number(value);
      }
    }
  }
  return buffers;
}

}  // namespace

Program::Program(const plan::Model& model, const plan::Plan& plan) {
  const ir::Symbols& symbols = *model.graph.symbols;
  std::vector<Use> uses(plan.values.size());
  std::set<int> given;
  for (ir::ValueId input : model.graph.inputs) {
    given = symbols_of(model.graph.shape(input), std::move(given));
  }
  input_symbols.assign(given.begin(), given.end());
  for (ir::ValueId output : model.graph.outputs) {
    sized_by_inputs.push_back(symbols_of(model.graph.shape(output), given).size() == given.size());
  }
  for (int point = 0; point < std::ssize(plan.points); ++point) {
    Entry entry{static_cast<int>(segments.size()), 0, static_cast<int>(layers.size())};
    for (int block = plan.points[point].block; block < plan.end_block(point); ++block) {
      add_block(*this, plan, plan.blocks[block], uses);
    }
    entry.end_segment = static_cast<int>(segments.size());
    entry.end_layer = static_cast<int>(layers.size());
    for (int i = entry.first_segment; i < entry.end_segment; ++i) {
      Segment& segment = segments[i];
      finish_segment(segment, layers, uses);
      segment.point = point;
      segment.ranged = std::all_of(segment.symbols.begin(), segment.symbols.end(), [&](int id) {
        return given.contains(id) &&
               symbols.in_profile(plan.points[point].profile, id).upper < Dim::kUnbounded;
      });
    }
    std::set<ValueId> taken;
    const std::vector<ValueId>& outputs = plan.blocks[plan.points[point].block].outputs;
    for (size_t i = 0; i < outputs.size(); ++i) {
      ValueId root = plan.root(outputs[i]);
      entry.written_in_place.push_back(sized_by_inputs[i] && uses[root].segment >= 0 &&
                                       taken.insert(root).second);
    }
    entry.sole_readers =
        find_sole_readers(plan, plan.blocks[plan.points[point].block], entry.first_layer);
    entries.push_back(std::move(entry));
  }
  profiles = rank_profiles(symbols, input_symbols, plan);
  buffers = share_buffers(plan, uses);
  makers.resize(plan.values.size());
  for (const plan::Block& block : plan.blocks) {
    for (const plan::Step& step : block.steps) {
      for (ValueId output : step.outputs) makers[output] = &step;
    }
  }
}

}  // namespace tempra::runtime
