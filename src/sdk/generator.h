// Kernels for any region with at most one anchor, attention aside, in CUDA C++ or OpenCL C.
#pragma once

#include <string>
#include <vector>

#include "sdk/printer.h"

namespace tempra::sdk {

/// How a program's loops are dealt out to threads.
struct Schedule {
  static constexpr int kPartThreads = 256;  ///< In a block, where there are parts.

  int lanes = 1;            ///< Neighbouring passes that a thread makes as one vector.
  bool along_fold = false;  ///< Whether lanes and neighbouring threads run along the folded loops.
  int team = 1;             ///< Threads that share one result's folded loops; a power of two.
  int parts = 1;  ///< At most so many teams share those loops, which then takes two launches.
  /// With `along_fold`: rows lie in short strips between each other's, as groups of channels do in
  /// an image, so neighbouring threads take neighbouring rows.
  bool strips = false;

  /// Such as "v8", "v4.row32", "v1.row256x128", "v8.column16" or "v4.strip32x64".
  std::string name() const;
  bool operator==(const Schedule&) const = default;
};

struct GeneratedTactic {
  Tactic tactic;
  Schedule schedule;
};

/// The generator's tactics for a region, likeliest first. The last is the plainest.
std::vector<GeneratedTactic> generated_tactics(const Region& region);
/// The kernels of one of those tactics, to launch in turn.
std::vector<KernelSource> generate(const Region& region, const Schedule& schedule, Dialect dialect);

/// A kernel for a program with no anchor, for a back end that builds a tactic from several steps.
KernelSource generate_elementwise(const Region& region, LoopProgram program, Dialect dialect);

}  // namespace tempra::sdk
