#include "builder/builder.h"

#include <algorithm>

#include "base/dtype.h"
#include "base/error.h"
#include "builder/close_calls.h"
#include "builder/lower.h"
#include "builder/partition.h"
#include "ir/text.h"
#include "runtime/executor.h"

namespace tempra::builder {
namespace {

using ir::Op;
using ir::ValueId;

std::string precision_of(const Region& region, uint32_t flags) {
  const ir::Graph& graph = region.graph;
  DType dtype = graph.dtype(graph.outputs[0]);
  bool product = false;
  for (const ir::Node& node : graph.nodes) {
    if (!is_anchor(node.op)) continue;
    dtype = graph.dtype(node.inputs[0]);
    product = node.op == Op::matmul || node.op == Op::conv || node.op == Op::attention;
    if (product) break;
  }
  switch (dtype) {
    case DType::float64: return "fp64";
    case DType::float32: return product && (flags & TEMPRA_REGION_TF32) != 0 ? "tf32" : "fp32";
    case DType::float16: return "fp16";
    case DType::bfloat16: return "bf16";
    default: return std::string(dtype_name(dtype));
  }
}

/// A concat of more parts than a region may read, as a tree.
ValueId concat_in_groups(ir::Builder& builder, std::vector<ValueId> parts, int64_t axis) {
  while (std::ssize(parts) > kMostRegionInputs) {
    std::vector<ValueId> groups;
    for (auto first = parts.begin(); first != parts.end();) {
      auto last = first + std::min<ptrdiff_t>(kMostRegionInputs, parts.end() - first);
      groups.push_back(builder.concat({first, last}, axis));
      first = last;
    }
    parts = std::move(groups);
  }
  return builder.concat(parts, axis);
}

class Planner {
 public:
  Planner(const std::shared_ptr<const plan::Model>& model, device::Device& device,
          const Tuning& options)
      : model_(*model),
        weights_(std::make_shared<runtime::WeightStore>(
            model, device, std::make_shared<device::Account>(device::Account{"a build"}))),
        regions_(device, model->region_flags, options),
        tuner_(regions_, *weights_, options),
        graph_(model->graph) {}

  plan::Plan run() {
    while (!try_to_plan()) {
    }
    auto host = [](const plan::Step& step) { return step.kind > plan::Step::Kind::require; };
    const auto& steps = draft_plan_.blocks[0].steps;
    if (regions_.device().captures() && std::none_of(steps.begin(), steps.end(), host)) {
      settle_close_calls(uses_, regions_, tuner_, [&] { return make_engine(); });
    }
    std::unique_ptr<runtime::Engine> engine = make_engine();
    plan::Plan plan = engine->plan();
    plan.weight_bytes = engine->weight_bytes();
    plan.arena_bytes = runtime::Executor(*engine).planned_arena();
    tuner_.sign(plan);
    dump("layers.ir", [&] { return layers_text(); });
    return plan;
  }

 private:
  /// False where it has learned something that calls for another try.
  bool try_to_plan() {
    while (decompose()) forced_.clear();
    drafts_.clear();
    add_draft(graph_);
    if (split_refused()) return false;

    std::set<int> ids;
    for (const Draft& draft : drafts_) ids.merge(regions_of(draft));
    size_t viable = count_viable(ids);
    tuner_.tune(ids);
    if (count_viable(ids) < viable) return false;

    for (Draft& draft : drafts_) choose_layouts(draft, regions_);
    draft_plan_ = lower(drafts_, model_);
    join_layers(draft_plan_, model_, regions_, [&](const auto& joined) { tuner_.tune(joined); });
    uses_.clear();
    ids.clear();
    for (const plan::Step* layer : draft_plan_.layers()) {
      if (regions_[layer->kernel].winner < 0) refuse(layer->name, regions_[layer->kernel]);
      ++uses_[layer->kernel];
      ids.insert(layer->kernel);
    }
    return tuner_.load_winners(ids);
  }

  size_t count_viable(const std::set<int>& ids) {
    return std::count_if(ids.begin(), ids.end(), [&](int id) { return regions_[id].viable(); });
  }

  /// The node's region, were it a layer alone.
  const Region& alone(const ir::Graph& graph, const ir::Node& node) {
    Piece piece = extract(graph, node.output(), [](ValueId) { return true; });
    return regions_[add_piece(piece, graph, name_of(node), model_, regions_).region];
  }

  /// Spells out the composites that the device does not take whole. False if there were none.
  bool decompose() {
    bool changed = false;
    auto rule = [&](ir::Builder& builder, const ir::Graph& source, const ir::Node& node,
                    const std::vector<ValueId>& inputs) -> std::optional<std::vector<ValueId>> {
      if (node.op == Op::concat && std::ssize(inputs) > kMostRegionInputs) {
        changed = true;
        return {{concat_in_groups(builder, inputs, node.integer("axis"))}};
      }
      if (!ir::is_composite(node.op) || alone(source, node).viable()) return std::nullopt;
      changed = true;
      return {{ir::decompose(builder, node, inputs)}};
    };
    ir::Graph rewritten = ir::rewrite(graph_, rule);
    if (changed) graph_ = std::move(rewritten);
    return changed;
  }

  int add_draft(const ir::Graph& graph) {
    auto index = static_cast<int>(drafts_.size());
    drafts_.push_back(make_draft(graph, forced_[index], model_, regions_));
    for (ir::NodeId id = 0; id < std::ssize(graph.nodes); ++id) {
      const ir::Node& node = graph.nodes[id];
      std::vector<int> blocks;
      if (node.op == Op::if_)
        blocks = {add_draft(node.graph("then")), add_draft(node.graph("else"))};
      if (node.op == Op::while_) blocks = {add_draft(node.graph("body"))};
      if (!blocks.empty()) drafts_[index].blocks[id] = blocks;
    }
    return index;
  }

  /// Cuts each layer that has no tactic: after its anchor, then before it, then into single nodes.
  bool split_refused() {
    bool any = false;
    for (int index = 0; index < std::ssize(drafts_); ++index) {
      const Draft& draft = drafts_[index];
      const ir::Graph& graph = *draft.graph;
      for (const Site& site : draft.sites) {
        if (!site.variants.empty()) continue;
        bool cut = false;
        auto force = [&](ValueId value) {
          if (draft.stored[value] || graph.constant(value) != nullptr) return;
          forced_[index].insert(value);
          cut = true;
        };
        if (site.anchor != nullptr) force(site.anchor->output());
        if (site.anchor != nullptr && !cut) {
          for (ValueId input : site.anchor->inputs) force(input);
        }
        for (size_t i = 0, count = cut ? 0 : site.nodes.size(); i < count; ++i) {
          force(graph.nodes[site.nodes[i]].output());
        }
        if (!cut) refuse(site.name, alone(graph, *graph.producer(site.root)));
        any = true;
      }
    }
    return any;
  }

  [[noreturn]] void refuse(const std::string& layer, const Region& region) const {
    throw Error(
        tuner_.ran_out_of_memory(region) ? ErrorCode::out_of_memory : ErrorCode::unsupported,
        fmt::format("{} has no tactic that works for layer {} ({}): {}", regions_.device().text(),
                    quote(layer), region.summary(), region.failures()),
        layer);
  }

  std::unique_ptr<runtime::Engine> make_engine() {
    auto plan = std::make_shared<plan::Plan>(draft_plan_);
    plan->target = runtime::fingerprint(regions_.device());
    runtime::Engine::Kernels kernels;
    std::map<int, int> places;
    for (const auto& entry : uses_) {
      const Region& region = regions_[entry.first];
      const Option& winner = region.options[region.winner];
      places[entry.first] = static_cast<int>(kernels.size());
      kernels.push_back(winner.kernel);
      plan::Kernel kernel{region.binary, winner.tactic.name, winner.tactic.flags,
                          winner.code.value(), precision_of(region, regions_.flags())};
      for (const Option& option : region.options) kernel.candidates.push_back(option.result);
      plan->kernels.push_back(std::move(kernel));
    }
    for (plan::Block& block : plan->blocks) {
      for (plan::Step& step : block.steps) {
        if (step.kind == plan::Step::Kind::launch) step.kernel = places.at(step.kernel);
      }
    }
    return std::make_unique<runtime::Engine>(plan, weights_, regions_.threads(), kernels);
  }

  std::string layers_text() {
    return join(draft_plan_.layers(), "\n", [&](const plan::Step* layer) {
      const Region& region = regions_[layer->kernel];
      return fmt::format("{}: {}, {} us\n{}", quote(layer->name),
                         region.options[region.winner].tactic.name, region.cost(),
                         ir::to_text(region.graph));
    });
  }

  const plan::Model& model_;
  std::shared_ptr<runtime::WeightStore> weights_;
  RegionTable regions_;
  Tuner tuner_;
  ir::Graph graph_;
  std::map<int, std::set<ValueId>> forced_;  // By draft.
  std::vector<Draft> drafts_;
  plan::Plan draft_plan_;
  std::map<int, int> uses_;
};

}  // namespace

plan::Plan make_plan(const std::shared_ptr<const plan::Model>& model, device::Device& device,
                     const Tuning& options) {
  // Tuning's memory goes back to the device, however the build ends.
  auto trim = [](device::Allocator* allocator) { allocator->trim(); };
  std::unique_ptr<device::Allocator, decltype(trim)> at_end(&device.allocator());
  return Planner(model, device, options).run();
}

}  // namespace tempra::builder
