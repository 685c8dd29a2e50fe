#include "builder/choices.h"

#include <algorithm>

#include "base/error.h"
#include "builder/layers.h"

namespace tempra::builder {
namespace {

TensorFormat format_of(const ir::Graph& graph, ir::ValueId value, bool last, bool as_plain) {
  TensorFormat format{graph.dtype(value),
                      std::string(layout_name(last && !as_plain)),
                      evaluate(graph.shape(value), graph.symbols->typical()),
                      {}};
  auto to_model_order = [](ir::Ints& axes) {
    std::rotate(axes.begin() + 1, axes.end() - 1, axes.end());
  };
  if (last && as_plain) to_model_order(format.shape);
  format.strides.assign(format.shape.size(), 1);
  for (size_t i = format.shape.size(); i-- > 1;) {
    format.strides[i - 1] = format.strides[i] * format.shape[i];
  }
  if (last && !as_plain) {
    to_model_order(format.shape);
    to_model_order(format.strides);
  }
  return format;
}

template <typename Info>
Info with_tensors(Info info, const Region& region, const Layer::Form& form, bool as_plain) {
  const ir::Graph& graph = region.graph;
  for (size_t i = 0; i < graph.inputs.size(); ++i) {
    info.inputs.push_back(format_of(graph, graph.inputs[i], form.last[i], as_plain));
  }
  for (ir::ValueId output : graph.outputs) {
    size_t place = info.inputs.size() + info.outputs.size();
    info.outputs.push_back(format_of(graph, output, form.last.at(place), as_plain));
  }
  return info;
}

LayerInfo describe(const Layer& layer, const Region& region, const Layer::Form& form) {
  return with_tensors(LayerInfo{layer.name, layer.nodes}, region, form, true);
}

TacticCandidate describe(const Option& option, const Region& region, const Layer::Form& form) {
  return with_tensors(TacticCandidate{option.tactic.name, option.tactic.source,
                                      option.result.workspace, option.result.time_us},
                      region, form, false);
}

void consult(const TacticSelector& selector, const Layer& layer, RegionTable& regions,
             const std::set<int>& ids) {
  std::vector<std::pair<Region*, Option*>> options;
  std::vector<TacticCandidate> candidates;
  for (const Layer::Form& form : layer.forms) {
    Region& region = regions[form.region];
    if (!ids.contains(form.region) || std::exchange(region.selected, true)) continue;
    for (Option& option : region.options) {
      if (!option.usable()) continue;
      options.emplace_back(&region, &option);
      candidates.push_back(describe(option, region, form));
    }
  }
  if (candidates.empty()) return;
  const Layer::Form& first = layer.forms[0];
  std::vector<bool> allowed(options.size());
  for (size_t place : selector.select(describe(layer, regions[first.region], first), candidates)) {
    if (place >= options.size()) {
      fail(ErrorCode::invalid_argument, "the selector chose candidate {} of layer {}, which has {}",
           place, quote(layer.name), options.size());
    }
    allowed[place] = true;
  }
  for (size_t i = 0; i < options.size(); ++i) {
    if (allowed[i]) continue;
    auto [region, option] = options[i];
    option->bar(Option::Bar::passed_over, "the selector did not allow it");
    region->untune();
  }
}

plan::Candidate explain(const Option& option, const Option& winner) {
  plan::Candidate candidate = option.result;
  candidate.rejected = option.objection();
  if (&option != &winner && candidate.rejected.empty() && !candidate.time_us) {
    candidate.rejected = option.tactic.is_fallback() ? "it is the last resort, and was not needed"
                                                     : "it was not timed";
  }
  return candidate;
}

struct Chosen {
  const Layer& layer;
  const Layer::Form& form;
  const Region& region;
  const Option& winner;
};

Chosen find_chosen(const plan::Plan& plan, const plan::Step& step, RegionTable& regions) {
  const plan::Kernel& kernel = plan.kernels[step.kernel];
  for (int id : regions.find(kernel.region)) {
    const Region& region = regions[id];
    auto [layer, form] = regions.layers().find(step.name, id);
    if (layer == nullptr || region.winner < 0) continue;
    const Option& winner = region.options[region.winner];
    if (winner.tactic.name == kernel.tactic) return {*layer, *form, region, winner};
  }
  fail(ErrorCode::internal, "layer {} was planned without the policy's say", quote(step.name));
}

}  // namespace

void consult_selector(const TacticSelector& selector, RegionTable& regions,
                      const std::set<int>& ids) {
  for (const Layer& layer : regions.layers().all()) {
    if (layer.kind != Layer::Kind::probe) consult(selector, layer, regions, ids);
  }
}

void record_choices(const plan::Plan& plan, RegionTable& regions,
                    std::vector<Record::Choice>& choices) {
  for (const plan::Step* step : plan.layers()) {
    auto [layer, form, region, winner] = find_chosen(plan, *step, regions);
    const device::Tactic& tactic = winner.tactic;
    choices.push_back({literal(layer.name), region.digest, tactic.name, tactic.source, form.last});
    // Only parts that are laid out as they were give the same joined layer again.
    for (size_t i = 0; i < layer.parts.size(); ++i) {
      const Layer::Form& inner = *layer.part_forms[i];
      choices.push_back({literal(layer.parts[i]->name), regions[inner.region].digest, "",
                         tactic.source, inner.last});
    }
  }
}

void explain_choices(plan::Plan& plan, const TacticSelector& selector, RegionTable& regions) {
  std::vector<TacticChoice> choices;
  for (const plan::Step* step : plan.layers()) {
    auto [layer, form, region, winner] = find_chosen(plan, *step, regions);
    std::vector<plan::Candidate>& candidates = plan.kernels[step->kernel].candidates;
    candidates.clear();
    for (const Option& option : region.options) candidates.push_back(explain(option, winner));
    if (selector.report)
      choices.push_back({describe(layer, region, form), describe(winner, region, form)});
  }
  if (selector.report) selector.report(choices);
}

}  // namespace tempra::builder
