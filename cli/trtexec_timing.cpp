#include "trtexec_timing.h"

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <future>

#include "bench.h"

namespace tempra::cli {
namespace {

using Clock = std::chrono::steady_clock;
using Milliseconds = std::chrono::duration<double, std::milli>;

TensorMap copies(const TensorMap& tensors, const Device& device) {
  TensorMap all;
  for (const auto& [name, tensor] : tensors)
    all.emplace(name, copy_to(tensor, tensor.dtype() == DType::string ? Device() : device));
  return all;
}

/// One context with tensors of its own.
class Stream {
 public:
  Stream(const Engine& engine, const TensorMap& inputs, const Device& place, bool use_graph)
      : context_(engine.context({.graph_mode = use_graph ? "auto" : "off"})),
        inputs_(copies(inputs, place)),
        outputs_(context_.run(inputs_)),
        enqueues_(std::ranges::all_of(engine.outputs(), [](const TensorInfo& output) {
          return output.ranked && !output.sequence && !output.optional &&
                 output.dtype != DType::string;
        })) {}

  /// Runs back to back, and gives the milliseconds for each run.
  double time(int runs) {
    const auto start = Clock::now();
    std::optional<Event> last;  // Each run in flight reports a bad index.
    for (int i = 0; i < runs; ++i) {
      if (enqueues_) last = context_.enqueue(inputs_, outputs_);
      if (!enqueues_) outputs_ = context_.run(inputs_);
    }
    if (last) last->wait();
    return Milliseconds(Clock::now() - start).count() / runs;
  }

  std::vector<double> repeat(int runs, size_t least, Milliseconds duration) {
    std::vector<double> times;
    for (const auto end = Clock::now() + duration; times.size() < least || Clock::now() < end;)
      times.push_back(time(runs));
    return times;
  }

  const TensorMap& outputs() const { return outputs_; }

 private:
  Context context_;
  TensorMap inputs_;
  TensorMap outputs_;
  bool enqueues_;
};

void print_times(std::string_view label, std::vector<double> times) {
  std::ranges::sort(times);
  const Benchmark all{.latencies_ms = std::move(times)};
  fmt::print(
      "[I] {}: min = {:g} ms, max = {:g} ms, mean = {:g} ms, median = {:g} ms, percentile(90%) = "
      "{:g} ms, percentile(95%) = {:g} ms, percentile(99%) = {:g} ms\n",
      label, all.percentile(0), all.percentile(100), all.mean(), all.percentile(50),
      all.percentile(90), all.percentile(95), all.percentile(99));
}

}  // namespace

TensorMap time_queries(const Engine& engine, const TensorMap& inputs, const TrtexecFlags& flags) {
  const Device place = flags.no_transfers ? engine.device() : Device();
  std::vector<Stream> streams;
  for (int i = 0; i < flags.streams; ++i)
    streams.emplace_back(engine, inputs, place, flags.use_graph);
  const auto on_all = [&](size_t least, Milliseconds duration) {
    std::vector<std::future<std::vector<double>>> results;
    for (Stream& stream : streams)
      results.push_back(
          std::async(std::launch::async, &Stream::repeat, &stream, 1, least, duration));
    std::vector<double> times;
    for (auto& result : results) std::ranges::copy(result.get(), std::back_inserter(times));
    return times;
  };
  on_all(0, Milliseconds(flags.warm_up_ms));
  const auto start = Clock::now();
  const auto latencies =
      on_all(std::max(flags.iterations, 1), Milliseconds(1e3 * flags.duration_s));
  const double seconds = Milliseconds(Clock::now() - start).count() / 1e3;

  fmt::print("[I] Timing trace has {} queries over {:g} s\n", latencies.size(), seconds);
  fmt::print("[I] === Performance summary ===\n");
  fmt::print("[I] Throughput: {:g} qps\n", static_cast<double>(latencies.size()) / seconds);
  print_times("Latency", latencies);
  TensorMap outputs = copies(streams[0].outputs(), {});
  streams.clear();
  if (!engine.device().is_host()) {
    // The device never idles within a group, so the wait at its end counts for little.
    constexpr int kGroup = 20;
    Stream resident(engine, inputs, engine.device(), flags.use_graph);
    resident.time(3);
    print_times("GPU Compute Time",
                resident.repeat(kGroup, 3, Milliseconds(std::min(500.0, 1e3 * flags.duration_s))));
  }
  fmt::print("[I] Total Host Walltime: {:g} s\n", seconds);
  return outputs;
}

}  // namespace tempra::cli
