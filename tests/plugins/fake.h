// A back end that runs the reference evaluator on a made-up clock.
//
// Its work waits in a queue until someone waits for an event, and checks its memory when it runs,
// so a missing wait shows. A graph with lanes runs its latest ready launch first, and is refused if
// two launches that it leaves unordered share memory that either writes. Its devices:
//
//   fake:0  has addresses, and captures
//   fake:1  also joins layers, and is a peer of fake:0
//   fake:2  has no addresses, and cannot capture
//
// FAKE_MACHINE makes up another machine, whose memory the host cannot address: for each device
// "name|architecture|family|NUMA node|traits", with ";" between them. The traits are f for a
// fixed-function accelerator and p for peer access. FAKE_CURRENT is the caller's current device.
// FAKE_FAIL="launch:3" fails the third call of that function. A launch takes a file from the
// folder FAKE_FAULTS, if there is one, and then fails.
#pragma once

#include <atomic>
#include <functional>
#include <string>
#include <vector>

#include "ir/graph.h"
#include "tempra/plugin.h"

namespace tempra::fake {

struct Tactic {
  std::string name;
  double time_us = 10;
  uint32_t flags = TEMPRA_TACTIC_CAPTURABLE;
  std::string source = "own";
  double after_another_us = 0;  ///< Added where the launch before was of another kernel.
  uint64_t workspace = 0;
  bool packs = false;  ///< It wants its weights' bytes reversed.
  enum Flaw {
    none,
    wrong_at_the_end,
    writes_nothing,
    no_compile,
    no_load,
    no_prepare,
    changes_input
  } flaw = none;
  std::string packing;    ///< The name of the form that it packs to.
  uint64_t reads = 0;     ///< The inputs that its packings claim to read.
  bool in_place = false;  ///< Its output may overwrite its first input.
};

constexpr uint32_t kCapturable = TEMPRA_TACTIC_CAPTURABLE;
constexpr uint32_t kFallback = TEMPRA_TACTIC_FALLBACK | TEMPRA_TACTIC_CAPTURABLE;

using Offer = std::function<std::vector<Tactic>(const ir::Graph& region)>;

struct Counts {
  std::atomic<int> compiles, prepares, launches, captures, replays, timings, uploads, allocations;
  std::atomic<int> side_launches, pinned_copies, pageable_copies, pinned_bytes;
  std::atomic<int> peer_copies, events, waits;
  std::atomic<uint64_t> managed_bytes, prefetched_bytes;
};

/// What a caller's native stream points to.
struct NativeStream {
  bool capturing = false;
  std::vector<std::function<void()>> captured;
};

struct State {
  Offer offer;  ///< Without one, each region has a fallback and a tactic that packs.
  /// Called as a launch or a copy runs, and may hold it up or throw.
  std::function<void()> on_launch;
  std::function<void(int kind)> on_copy;
  /// Is told of each call through the table that can fail, and fails it by giving true.
  std::function<bool(std::string_view function)> on_call;
  std::function<void(const char* name)> on_range;
  std::function<void()> on_pin;
  Counts counts;
  std::atomic<bool> saw_tf32;
};

/// The table, with `on_call` and FAKE_FAIL before its functions.
const tempra_plugin* with_faults(const tempra_plugin* table);

}  // namespace tempra::fake

extern "C" __attribute__((visibility("default"))) tempra::fake::State* tempra_fake_state();
