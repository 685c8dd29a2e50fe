#include "builder/close_calls.h"

#include <algorithm>
#include <chrono>

#include "base/error.h"
#include "base/log.h"
#include "base/random.h"
#include "runtime/executor.h"

namespace tempra::builder {
namespace {

constexpr int kRounds = 7;
constexpr int kLossesAllowed = 1;
constexpr double kSampleMicroseconds = 1500;

/// An engine that runs again and again on the same tensors.
class Runner {
 public:
  Runner(std::unique_ptr<runtime::Engine> engine, const TensorMap& inputs)
      : engine_(std::move(engine)),
        executor_(*engine_),
        request_(runtime::make_request(*engine_, inputs, nullptr)),
        start_(engine_->device()),
        stop_(engine_->device()) {
    executor_.start(request_);  // Launched directly. The next is captured.
    count_ = static_cast<int>(std::clamp(kSampleMicroseconds / std::max(sample(), 1.0), 1.0, 50.0));
  }
  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;
  ~Runner() { executor_.stream().drain(); }

  double sample() {
    executor_.start(request_);
    executor_.stream().record(start_);
    for (int i = 0; i < count_; ++i) executor_.start(request_);
    executor_.stream().record(stop_);
    return stop_.microseconds_since(start_) / count_;
  }

 private:
  std::unique_ptr<runtime::Engine> engine_;
  runtime::Executor executor_;
  runtime::Request request_;
  device::Event start_;
  device::Event stop_;
  int count_ = 1;
};

TensorMap random_inputs(const runtime::Engine& engine) {
  device::Stream stream(engine.device(), 1);
  TensorMap inputs;
  const ir::Graph& graph = engine.model().graph;
  for (size_t i = 0; i < graph.inputs.size(); ++i) {
    const ir::Type& type = graph.type(graph.inputs[i]);
    ir::Ints shape = evaluate(type.shape, engine.plan().points[0].symbols.typical());
    Tensor host(type.dtype, shape);
    fill_random(host, inputs.size());
    Tensor tensor = engine.device().make_tensor(type.dtype, shape);
    stream.upload(engine.device().locate(tensor), host.data(), host.byte_size());
    stream.synchronize();
    inputs.emplace(graph.input_names[i], tensor);
  }
  return inputs;
}

/// The two take turns, so that a drifting clock favours neither.
bool beats(Runner& challenger, Runner& holder) {
  int losses = 0;
  for (int round = 0; round < kRounds && losses <= kLossesAllowed; ++round) {
    double held = holder.sample();
    losses += challenger.sample() >= held;
  }
  return losses <= kLossesAllowed;
}

struct Challenge {
  Region* region;
  int option;
  double stake;
};

std::vector<Challenge> find_challenges(const std::map<int, int>& uses, RegionTable& regions,
                                       double close_call) {
  std::vector<Challenge> all;
  for (auto [id, count] : uses) {
    Region& region = regions[id];
    for (int i = 0; !region.from_cache && i < std::ssize(region.options); ++i) {
      const Option& option = region.options[i];
      if (i == region.winner || !option.checked || !option.usable() || !option.kernel) continue;
      double margin = region.cost() * close_call - option.result.time_us.value();
      if (margin >= 0) all.push_back({&region, i, margin * count});
    }
  }
  std::stable_sort(all.begin(), all.end(),
                   [](const Challenge& a, const Challenge& b) { return a.stake > b.stake; });
  return all;
}

}  // namespace

void settle_close_calls(const std::map<int, int>& uses, RegionTable& regions, Tuner& tuner,
                        const MakeEngine& make_engine,
                        std::chrono::steady_clock::time_point deadline) {
  std::vector<Challenge> challenges = find_challenges(uses, regions, tuner.close_call());
  TensorMap inputs;
  std::unique_ptr<Runner> holder;
  for (size_t i = 0; i < challenges.size() && std::chrono::steady_clock::now() < deadline; ++i) {
    tuner.report("timing", i, challenges.size());
    Region& region = *challenges[i].region;
    int before = region.winner;
    try {
      if (!holder) {
        auto engine = make_engine();
        inputs = random_inputs(*engine);
        holder = std::make_unique<Runner>(std::move(engine), inputs);
      }
      region.winner = challenges[i].option;
      auto challenger = std::make_unique<Runner>(make_engine(), inputs);
      if (beats(*challenger, *holder)) {
        log_line(Severity::debug, "layer {}: {} beats {} in the whole graph", quote(region.layer),
                 region.options[region.winner].tactic.name, region.options[before].tactic.name);
        holder = std::move(challenger);
        tuner.remember(region);
        continue;
      }
    } catch (const Error& error) {
      // The typical sizes may not suit the model, or two arenas may not fit.
      if (error.code() == ErrorCode::device) throw;
      log_line(Severity::debug, "the whole graph was not timed: {}", error.what());
      if (!holder) break;
    }
    region.winner = before;
  }
  if (!challenges.empty()) tuner.report("timing", challenges.size(), challenges.size());
}

}  // namespace tempra::builder
