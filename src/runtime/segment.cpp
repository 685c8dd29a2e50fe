#include "runtime/segment.h"

#include <algorithm>

#include "base/error.h"
#include "base/log.h"
#include "base/settings.h"

namespace tempra::runtime {
namespace {

constexpr size_t kMostReplays = 16;

template <typename Body>
void for_layer(const plan::Step& layer, Body body) {
  try {
    body();
  } catch (const Error& error) {
    throw Error(error.code(), fmt::format("layer {}: {}", quote(layer.name), error.what()),
                layer.nodes.empty() ? "" : layer.nodes[0]);
  }
}

std::optional<double> tuned_time(const plan::Kernel& kernel) {
  for (const plan::Candidate& candidate : kernel.candidates) {
    if (candidate.tactic == kernel.tactic) return candidate.time_us;
  }
  return std::nullopt;
}

}  // namespace

SegmentRunner::SegmentRunner(Frame& frame, const Segment& segment)
    : frame_(frame),
      segment_(segment),
      graph_mode_(frame.graph_mode),
      plain_(config::text("allocator") == "plain"),
      most_lanes_(static_cast<int>(config::integer("stream_limit"))),
      most_events_(config::integer("event_limit")) {}

uint64_t SegmentRunner::planned_arena() {
  const plan::Point& point = frame_.engine.plan().points[segment_.point];
  ir::Ints symbols = point.symbols.typical();
  if (!segment_.ranged) return state_at(symbols).arena.total;
  const ir::Symbols& whole = *frame_.engine.model().graph.symbols;
  for (int id : segment_.symbols) symbols[id] = whole.in_profile(point.profile, id).upper;
  largest_ = state_at(symbols).arena;
  return largest_->total;
}

uint64_t SegmentRunner::arena_at(const ir::Ints& symbols) {
  if (State* state = find_state(symbols)) return state->arena.total;
  for (const plan::Step* check : segment_.checks) {
    if (check->zero.evaluate(symbols) != 0) return 0;
  }
  const Engine& engine = frame_.engine;
  for (int index : segment_.layers) {
    for (ValueId output : engine.program().layers[index]->outputs) {
      for (const Dim& dim : engine.plan().values[output].type.shape) {
        if (dim.evaluate(symbols) < 0) return 0;
      }
    }
  }
  return state_at(symbols).arena.total;
}

SegmentRunner::State* SegmentRunner::find_state(const ir::Ints& symbols) {
  key_.clear();
  for (int id : segment_.symbols) key_.push_back(symbols[id]);
  auto found = states_.find(key_);
  if (found == states_.end()) return nullptr;
  if (auto place = found->second.place)
    frame_.recent.splice(frame_.recent.begin(), frame_.recent, *place);
  return &found->second;
}

SegmentRunner::State& SegmentRunner::state_at(const ir::Ints& symbols) {
  if (State* state = find_state(symbols)) return *state;
  if (frame_.recent.size() >= frame_.most_recent && !frame_.captured) {
    frame_.stream.synchronize();
    frame_.recent.back().first->states_.erase(frame_.recent.back().second);
    frame_.recent.pop_back();
  }
  State& state = states_.emplace(key_, make_state(symbols)).first->second;
  state.place = frame_.recent.emplace(frame_.recent.begin(), this, key_);
  state.life = {tracking::Kind::shape_cache, 0, [&] {
                  return fmt::format("the sizes ({}) of {}", join(key_, ", "),
                                     frame_.engine.account()->name);
                }};
  return state;
}

SegmentRunner::State& SegmentRunner::state_for(const Sizes& sizes) {
  if (State* state = find_state(sizes.values()); state != nullptr && state->checked) return *state;
  for (const plan::Step* check : segment_.checks) {
    if (check->zero.evaluate(sizes.values()) == 0) continue;
    std::string message = check->message + sizes.facts({check->zero});
    if (check->nodes.empty()) throw Error(ErrorCode::invalid_argument, message);
    const std::string& node = check->nodes[0];
    throw Error(ErrorCode::invalid_argument, fmt::format("node {}: {}", quote(node), message),
                node);
  }
  const Engine& engine = frame_.engine;
  for (int index : segment_.layers) {
    const plan::Step& layer = *engine.program().layers[index];
    for (ValueId output : layer.outputs) {
      for_layer(layer, [&] { sizes.shape(engine.plan().values[output].type); });
    }
  }
  State& state = state_at(sizes.values());
  if (plain_) {
    state.separate.resize(state.arena.sizes.size());
    for (size_t i = 0; i < state.separate.size(); ++i) {
      state.separate[i] = frame_.allocate(state.arena.sizes[i], "arena");
    }
  }
  state.checked = true;
  return state;
}

SegmentRunner::State SegmentRunner::make_state(const ir::Ints& symbols) {
  const Engine& engine = frame_.engine;
  auto bytes = [&](ValueId value) { return byte_size(engine.plan().values[value].type, symbols); };
  State state;
  std::vector<uint64_t> sizes;
  for (ValueId value : segment_.results) state.result_sizes.push_back(bytes(value));
  for (ValueId value : segment_.temporaries) sizes.push_back(bytes(value));
  for (int index : segment_.layers) {
    const plan::Step& layer = *engine.program().layers[index];
    sizes.push_back(0);
    if (std::none_of(layer.outputs.begin(), layer.outputs.end(), bytes)) continue;
    ir::Ints own;
    for (int id : layer.symbols) own.push_back(symbols[id]);
    for_layer(layer, [&] {
      auto entry =
          state.prepared.try_emplace({layer.kernel, own}, engine.kernel(index), frame_.stream, own);
      sizes.back() = entry.first->second.workspace();
      state.calls.push_back({index, &entry.first->second, sizes.size() - 1});
    });
  }
  for (uint64_t& size : sizes) size = plain_ ? size : engine.device().aligned(size);
  plan_batches(state);
  for (Batch& batch : state.batches) plan_lanes(state, batch);
  std::vector<Lifetime> needs = lifetimes(state);
  if (!plain_) reuse_inputs(state, sizes, needs);
  state.arena = plan_arena(std::move(needs), std::move(sizes));
  // Smaller buffers can pack worse. The plan for the largest sizes then holds them, on one lane.
  const auto& wanted = state.arena.sizes;
  if (!plain_ && largest_ && state.arena.total > largest_->total &&
      std::equal(wanted.begin(), wanted.end(), largest_->sizes.begin(), std::less_equal())) {
    state.arena = *largest_;
    for (Batch& batch : state.batches) batch = {batch.begin, batch.end, batch.capturable};
  }
  return state;
}

void SegmentRunner::plan_batches(State& state) const {
  const Engine& engine = frame_.engine;
  for (size_t i = 0; i < state.calls.size(); ++i) {
    const plan::Step& layer = *engine.program().layers[state.calls[i].layer];
    uint32_t flags = engine.plan().kernels[layer.kernel].tactic_flags;
    bool capturable = graph_mode_ != "off" && (flags & TEMPRA_TACTIC_CAPTURABLE) != 0;
    if (state.batches.empty() || state.batches.back().capturable != capturable) {
      state.batches.push_back({i, i, capturable});
    }
    ++state.batches.back().end;
  }
  for (Batch& batch : state.batches) {
    if (graph_mode_ == "auto" && batch.end == batch.begin + 1) batch.capturable = false;
  }
}

void SegmentRunner::plan_lanes(const State& state, Batch& batch) const {
  if (!batch.capturable || most_lanes_ == 1) return;
  const plan::Plan& plan = frame_.engine.plan();
  std::vector<Task> tasks;
  std::map<ValueId, int> makers;
  for (size_t i = batch.begin; i < batch.end; ++i) {
    const plan::Step& layer = *frame_.engine.program().layers[state.calls[i].layer];
    const plan::Kernel& kernel = plan.kernels[layer.kernel];
    Task task{{}, tuned_time(kernel), (kernel.tactic_flags & TEMPRA_TACTIC_ANY_LANE) != 0};
    for (ValueId input : layer.inputs) {
      auto maker = makers.find(plan.root(input));
      if (maker != makers.end()) task.after.push_back(maker->second);
    }
    for (ValueId output : layer.outputs) makers[output] = static_cast<int>(tasks.size());
    tasks.push_back(std::move(task));
  }
  for (int most = most_lanes_; most > 1; --most) {
    std::vector<Placement> placements = place_on_lanes(tasks, most);
    int lanes = std::ranges::max(placements, {}, &Placement::lane).lane + 1;
    if (lanes == 1) return;
    // Each lane also has an event of its own, for the graph's start and end.
    if (lanes + std::ranges::count(placements, true, &Placement::awaited) > most_events_) continue;
    batch.lanes = lanes;
    batch.placements = std::move(placements);
    return;
  }
}

/// What a launch touches is needed for as long as later ones may run beside it.
std::vector<Lifetime> SegmentRunner::lifetimes(const State& state) const {
  std::vector<Lifetime> all = segment_.lifetimes;
  std::map<ValueId, int> needed_until;
  for (const Batch& batch : state.batches) {
    for (size_t i = 0; i < batch.placements.size(); ++i) {
      const Call& call = state.calls[batch.begin + i];
      int last = all[state.calls[batch.begin + batch.placements[i].horizon].workspace].first;
      all[call.workspace].last = last;
      const plan::Step& layer = *frame_.engine.program().layers[call.layer];
      for (const auto* values : {&layer.inputs, &layer.outputs}) {
        for (ValueId value : *values) {
          int& until = needed_until[frame_.engine.plan().root(value)];
          until = std::max(until, last);
        }
      }
    }
  }
  for (size_t i = 0; i < segment_.temporaries.size(); ++i) {
    auto found = needed_until.find(segment_.temporaries[i]);
    if (found != needed_until.end()) all[i].last = std::max(all[i].last, found->second);
  }
  return all;
}

/// Gives an output the place of an input that nothing else may still read, where its kernel allows.
void SegmentRunner::reuse_inputs(const State& state, const std::vector<uint64_t>& sizes,
                                 std::vector<Lifetime>& lifetimes) const {
  const plan::Plan& plan = frame_.engine.plan();
  std::map<ValueId, int> slots;
  for (ValueId value : segment_.temporaries) slots.emplace(value, slots.size());
  std::set<int> beside;  // The layers that may start before an earlier one has ended.
  for (const Batch& batch : state.batches) {
    for (int i = 0; i < std::ssize(batch.placements); ++i) {
      for (int k = i + 1; k <= batch.placements[i].horizon; ++k)
        beside.insert(state.calls[batch.begin + k].layer);
    }
  }
  for (const Call& call : state.calls) {
    const plan::Step& layer = *frame_.engine.program().layers[call.layer];
    int now = lifetimes[call.workspace].first;
    for (size_t i = 0; i < layer.outputs.size(); ++i) {
      int input = call.prepared->kernel().overwritable(i);
      if (input < 0 || input >= std::ssize(layer.inputs)) continue;
      ValueId dying = plan.root(layer.inputs[input]);
      auto from = slots.find(dying);
      auto to = slots.find(layer.outputs[i]);
      auto is_it = [&](ValueId value) { return plan.root(value) == dying; };
      if (from == slots.end() || to == slots.end() || sizes[from->second] != sizes[to->second] ||
          lifetimes[from->second].last != now || beside.contains(call.layer) ||
          std::count_if(layer.inputs.begin(), layer.inputs.end(), is_it) != 1) {
        continue;
      }
      lifetimes[to->second].inherits = from->second;
      slots.erase(from);
    }
  }
}

tempra_buffer SegmentRunner::slot(const State& state, size_t index) const {
  return plain_ ? state.separate[index].at() : frame_.arena.at(state.arena.offsets[index]);
}

void SegmentRunner::place_temporaries(const State& state) {
  for (size_t i = 0; i < segment_.temporaries.size(); ++i) {
    ValueId value = segment_.temporaries[i];
    frame_.place(value) = state.arena.sizes[i] == 0 ? frame_.own(value, 0) : slot(state, i);
  }
}

void SegmentRunner::launch(const State& state, const Call& call, const device::Kernel* previous) {
  const plan::Step& layer = *frame_.engine.program().layers[call.layer];
  const auto& weights = frame_.engine.weights(call.layer);
  addresses_.clear();
  for (size_t i = 0; i < layer.inputs.size(); ++i) {
    addresses_.push_back(weights[i] ? weights[i]->at() : frame_.place(layer.inputs[i]));
  }
  for (ValueId output : layer.outputs) addresses_.push_back(frame_.place(output));
  for_layer(layer, [&] {
    call.prepared->launch(addresses_.data(), addresses_.data() + layer.inputs.size(),
                          slot(state, call.workspace), previous, call.layer + 1);
  });
}

void SegmentRunner::launch(const State& state, const Batch& batch) {
  for (size_t i = batch.begin; i < batch.end; ++i) {
    launch(state, state.calls[i],
           i > batch.begin ? &state.calls[i - 1].prepared->kernel() : nullptr);
  }
}

std::optional<device::CapturedGraph> SegmentRunner::capture(const State& state,
                                                            const Batch& batch) {
  device::Stream& stream = frame_.stream;
  std::map<int, device::Event> marks;
  auto launches = [&] {
    place_temporaries(state);
    if (batch.lanes == 1) return launch(state, batch);
    log_line(Severity::debug,
             "a graph of {} layers has {} lanes side by side, with {} layers off the first",
             batch.placements.size(), batch.lanes,
             std::count_if(batch.placements.begin(), batch.placements.end(),
                           [](const Placement& each) { return each.lane > 0; }));
    std::vector<const device::Kernel*> previous(batch.lanes);
    for (int i = 0; i < std::ssize(batch.placements); ++i) {
      const Placement& placement = batch.placements[i];
      const Call& call = state.calls[batch.begin + i];
      stream.select_lane(placement.lane);
      for (int other : placement.waits) stream.follow(marks.at(other));
      launch(state, call, placement.waits.empty() ? previous[placement.lane] : nullptr);
      previous[placement.lane] = &call.prepared->kernel();
      if (placement.awaited) stream.record(marks.try_emplace(i, stream.device()).first->second);
    }
  };
  return stream.capture(std::ref(launches), batch.lanes);
}

/// Null the first time that these addresses are seen: libraries set themselves up on a direct
/// launch, and addresses that never come back are not worth a graph.
SegmentRunner::Replay* SegmentRunner::find_replay(State& state) {
  addresses_.assign(1, frame_.arena.at());
  for (ValueId value : segment_.arguments) addresses_.push_back(frame_.place(value));
  for (ValueId value : segment_.results) addresses_.push_back(frame_.place(value));
  auto same = [](tempra_buffer a, tempra_buffer b) {
    return a.handle == b.handle && a.offset == b.offset;
  };
  auto& replays = state.replays;
  for (auto it = replays.begin(); it != replays.end(); ++it) {
    if (!std::equal(addresses_.begin(), addresses_.end(), it->addresses.begin(), same)) continue;
    replays.splice(replays.begin(), replays, it);
    return &replays.front();
  }
  if (replays.size() >= kMostReplays) {
    if (!replays.back().graphs.empty()) frame_.stream.synchronize();
    replays.pop_back();
  }
  replays.push_front({addresses_});
  return nullptr;
}

void SegmentRunner::run(const Sizes& sizes, const Interceptor& interceptor) {
  State& state = state_for(sizes);
  if (frame_.captured && state.place) frame_.recent.erase(*std::exchange(state.place, {}));
  if (!plain_) frame_.grow_arena(state.arena.total);
  for (size_t i = 0; tracking::is_on(tracking::Kind::operations) && i < state.calls.size(); ++i) {
    tracking::count_operation(frame_.engine.program().layers[state.calls[i].layer]->name);
  }
  for (size_t i = 0; i < segment_.results.size(); ++i) {
    if (!frame_.bound[segment_.results[i]]) frame_.own(segment_.results[i], state.result_sizes[i]);
  }
  if (interceptor) {
    place_temporaries(state);
    // It may launch a layer again, or read its inputs afterwards.
    for (size_t i = 0; i < segment_.temporaries.size(); ++i) {
      if (state.arena.inherited[i]) frame_.own(segment_.temporaries[i], state.arena.sizes[i]);
    }
    for (const Call& call : state.calls) {
      interceptor(call.layer, sizes, [&](bool follows) {
        launch(state, call, follows ? &call.prepared->kernel() : nullptr);
      });
    }
    return;
  }

  Replay* replay = graph_mode_ == "off" || frame_.captured ? nullptr : find_replay(state);
  if (replay != nullptr) replay->graphs.resize(state.batches.size());
  bool placed = false;
  for (size_t i = 0; i < state.batches.size(); ++i) {
    if (replay != nullptr && state.batches[i].capturable) {
      auto& graph = replay->graphs[i];
      if (!graph && (graph = capture(state, state.batches[i]))) {
        replay->lives.emplace_back(tracking::Kind::plan_cache, 0, [&] {
          return fmt::format("a graph of {} layers of {}",
                             state.batches[i].end - state.batches[i].begin,
                             frame_.engine.account()->name);
        });
      }
      if (graph && frame_.stream.launch(*graph)) continue;
    }
    if (!std::exchange(placed, true)) place_temporaries(state);
    launch(state, state.batches[i]);
  }
}

}  // namespace tempra::runtime
