#include "bench.h"

#include <algorithm>
#include <chrono>
#include <numeric>

namespace tempra::cli {
namespace {

using Clock = std::chrono::steady_clock;

std::vector<double> time_runs(Context& context, const TensorMap& inputs, size_t least_runs,
                              Clock::duration least_time) {
  std::vector<double> times_ms;
  const auto end = Clock::now() + least_time;
  while (times_ms.size() < least_runs || Clock::now() < end) {
    const auto start = Clock::now();
    context.run(inputs);
    times_ms.push_back(std::chrono::duration<double, std::milli>(Clock::now() - start).count());
  }
  return times_ms;
}

}  // namespace

double Benchmark::percentile(int percent) const {
  const size_t rank = (latencies_ms.size() * percent + 99) / 100;
  return latencies_ms[std::max<size_t>(rank, 1) - 1];
}

double Benchmark::mean() const {
  return std::accumulate(latencies_ms.begin(), latencies_ms.end(), 0.0) /
         static_cast<double>(latencies_ms.size());
}

Benchmark measure(const Engine& engine, const TensorMap& inputs, int runs, bool profile) {
  using namespace std::chrono_literals;
  Benchmark result;
  for (const auto& [name, tensor] : inputs) {
    result.inputs.emplace(name, copy_to(tensor, engine.device()));
  }
  Context context = engine.context();
  time_runs(context, result.inputs, 3, 100ms);
  result.latencies_ms = runs > 0 ? time_runs(context, result.inputs, runs, 0s)
                                 : time_runs(context, result.inputs, 10, 1s);
  std::sort(result.latencies_ms.begin(), result.latencies_ms.end());
  if (profile) result.layers = context.profile(result.inputs);
  return result;
}

}  // namespace tempra::cli
