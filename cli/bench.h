// Measures an engine's latency.
#pragma once

#include <string>
#include <vector>

#include "tempra/tempra.hpp"

namespace tempra::cli {

struct Benchmark {
  TensorMap inputs;
  std::vector<double> latencies_ms;  ///< Ascending.
  std::vector<LayerTime> layers;     ///< Empty unless a profile was asked for.

  /// By nearest rank; `percent` is from 0 to 100.
  double percentile(int percent) const;
  double mean() const;
};

/// Times whole runs by the host's clock, with the inputs already on the device. Where `runs` is
/// zero, it runs for a second and at least ten times.
Benchmark measure(const Engine& engine, const TensorMap& inputs, int runs, bool profile);

}  // namespace tempra::cli
