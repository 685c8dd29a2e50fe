// Which schedules suit a region. kernel_writer.cpp prints them.
#include "sdk/generator.h"

#include <algorithm>
#include <bit>

#include "base/error.h"
#include "sdk/kernel_writer.h"
#include "sdk/staged.h"

namespace tempra::sdk {
namespace {

using ir::Op;

constexpr int kMostLanes = 8;

struct Lowered {
  const ir::Node* anchor = nullptr;
  std::vector<LoopProgram> programs;  // Empty where the region is no nest of loops.

  bool staged() const { return anchor != nullptr && is_staged(*anchor); }
};

Lowered lower(const Region& region) {
  const ir::Graph& graph = region.graph;
  auto anchors = find_anchors(graph);
  Placed target = target_of(graph);
  bool normalizes = target.beside >= 0 && anchors[0]->op == Op::normalize;
  if (anchors.size() > 1 || (graph.outputs.size() != 1 && !normalizes)) return {};
  Memory memory{graph};
  Lowered lowered{anchors.empty() ? nullptr : anchors[0]};
  if (anchors.empty()) {
    lowered.programs = {lower_elementwise(memory, target)};
  } else if (anchors[0]->op == Op::scatter) {
    lowered.programs = lower_scatter(memory, *anchors[0], target);
  } else if (auto program = lower_fold(memory, *anchors[0], target)) {
    lowered.programs = {*program};
  }
  for (LoopProgram& program : lowered.programs) {
    if (lowered.anchor != nullptr && folds_in_any_order(*lowered.anchor))
      follow_load(graph, program);
    merge_loops(program);
  }
  return lowered;
}

int64_t typical_passes(const Region& region, const LoopProgram& program, bool folded) {
  Dim count = 1;
  for (int k : find_loops(program, folded)) count = count * program.loops[k].extent;
  return count.evaluate(region.graph.symbols->typical());
}

int lanes_for(const LoopProgram& program, bool along_fold) {
  return Printer::widest_lanes(program, vector_loop(program, along_fold), kMostLanes);
}

/// Whether the anchor's first operand lies in memory along this loop, `step` elements a pass.
bool reads_along(const LoopProgram& program, int loop, const Dim& step = 1) {
  for (Register r = 0; loop >= 0 && r < program.anchor; ++r) {
    const Instruction& it = program.instructions[r];
    if (it.kind == Instruction::load && it.address.steps[loop] == step) return true;
  }
  return false;
}

/// The power of two that gives each thread about `passes` of `work`.
int team_for(int64_t work, int64_t passes, int most) {
  auto threads = static_cast<uint64_t>(std::clamp<int64_t>((work + passes - 1) / passes, 1, most));
  return static_cast<int>(std::bit_ceil(threads));
}

/// Whether the rows interleave in memory: each is made of short strips, and the next row's lie
/// right after them.
bool lies_in_strips(const Region& region, const LoopProgram& program) {
  constexpr int64_t kLongestStrip = 64;
  int inner = vector_loop(program, true);
  int next_row = vector_loop(program, false);
  if (next_row < 0 || find_loops(program, true).size() < 2) return false;
  const Dim& strip = program.loops[inner].extent;
  return strip.evaluate(region.graph.symbols->typical()) <= kLongestStrip &&
         reads_along(program, inner) && reads_along(program, next_row, strip);
}

/// Adds `whole` with its rows in parts, where they are long and too few to fill a GPU.
void add_parted(std::vector<Schedule>& list, Schedule whole, int64_t results, int64_t depth) {
  constexpr int64_t kBlocks = 1024;
  constexpr int64_t kMostTeams = 8;  // In a block, where they lie across the results.
  (whole.along_fold ? depth : results) /= whole.lanes;
  int teams = whole.along_fold && !whole.strips ? 1 : team_for(results, 1, kMostTeams);
  whole.team = Schedule::kPartThreads / teams;
  int64_t room = kBlocks / std::max<int64_t>((results + teams - 1) / teams, 1);
  int64_t passes = depth / whole.team;
  if (room < 4 || passes < 16) return;
  // Each block of the second kernel reads what all parts came to, so they must not be too many.
  auto most = static_cast<int>(std::min<int64_t>(room, 4 * whole.team));
  for (int64_t each : {2, 8}) {
    whole.parts = std::min(team_for(passes, each, most), most);
    list.push_back(whole);
  }
}

std::vector<Schedule> schedules(const Region& region, const ir::Node* anchor,
                                const LoopProgram& program) {
  int across = lanes_for(program, false);
  if (anchor == nullptr || anchor->op == Op::scatter) {
    return {{across}, {std::max(across / 4, 1)}};
  }
  int64_t results = typical_passes(region, program, false);
  int64_t depth = typical_passes(region, program, true);
  if (anchor->op == Op::prefix_scan) {
    // A few rows leave a GPU idle anyway, and may turn out far longer than is typical.
    bool few = results <= 64;
    bool may_grow = region.graph.type(anchor->output()).size().upper() > 1 << 20;
    Schedule whole{1, true, few && may_grow ? 256 : team_for(depth, 16, 256)};
    if (few && depth >= 1 << 14) return {{1, true, 256, 128}, whole};
    return {whole};
  }
  int along = lanes_for(program, true);
  bool rows = reads_along(program, vector_loop(program, true));
  bool columns = reads_along(program, vector_loop(program, false));
  // A team's variables go through shared memory, which holds no more than this of two wide ones.
  if (keeps_rows(*anchor) && dtype_size(region.graph.dtype(anchor->inputs[0])) > 4) {
    across = std::min(across, 2);
  }
  std::vector<Schedule> list;
  if (folds_in_any_order(*anchor)) {
    Schedule strips{along, true, team_for(depth / along, 4, 128), 1, true};
    if (lies_in_strips(region, program)) {
      add_parted(list, strips, results, depth);
      list.push_back(strips);
    } else {
      add_parted(list, columns && !rows ? Schedule{across} : Schedule{along, true}, results, depth);
    }
  }
  if (keeps_rows(*anchor)) {
    if (columns && !rows) {
      list.push_back({across, false, team_for(depth, 8, 64)});
      list.push_back({across, false, team_for(depth, 2, 128)});
    }
    list.push_back({along, true, team_for(depth / along, 4, 512)});
    if (rows || !columns) list.push_back({along, true, team_for(depth / along, 1, 512)});
    return list;
  }
  // Teams pay only where the results alone cannot fill a GPU.
  constexpr int64_t kBusyThreads = 1 << 17;
  if (rows && depth >= 16 && (anchor->op == Op::reduce || results < kBusyThreads / 8)) {
    list.push_back({along, true, team_for(depth / along, 4, 256)});
    list.push_back({along, true, team_for(depth / along, 1, 256)});
  }
  if (results / across < kBusyThreads && depth >= 32 && columns) {
    list.push_back({across, false, team_for(depth, 8, 64)});
    list.push_back({across, false, team_for(depth, 2, 128)});
  }
  list.push_back({across});
  list.push_back({std::max(across / 4, 1)});
  return list;
}

/// Whether each result costs so much that a tiled kernel or a library will always win.
bool is_heavy(const Region& region, const ir::Node* anchor, const LoopProgram& program) {
  if (anchor == nullptr || (anchor->op != Op::matmul && anchor->op != Op::conv)) return false;
  constexpr int64_t kMostProducts = int64_t{1} << 24;
  int64_t depth = typical_passes(region, program, true);
  bool depthwise = anchor->op == Op::conv && region.graph.shape(anchor->inputs[1])[1] == 1;
  // With few rows, reading packed weights in place beats expanding them for a library.
  constexpr int64_t kFewRows = 8;
  const ir::Node* packed = region.graph.producer(anchor->inputs[1], Op::unpack);
  if (packed != nullptr && typical_passes(region, program, false) <=
                               kFewRows * region.graph.shape(packed->output())[1].value()) {
    return false;
  }
  return !depthwise && depth * typical_passes(region, program, false) > kMostProducts;
}

}  // namespace

std::string Schedule::name() const {
  std::string text = fmt::format("v{}", lanes);
  std::string_view way = strips ? "strip" : along_fold ? "row" : "column";
  if (team > 1 || along_fold) text += fmt::format(".{}{}", way, team);
  return parts > 1 ? text + fmt::format("x{}", parts) : text;
}

std::vector<GeneratedTactic> generated_tactics(const Region& region) {
  Lowered lowered = lower(region);
  if (lowered.staged()) return {{{"generated.staged", "generated"}, {}}};
  if (lowered.programs.empty()) return {};
  const LoopProgram& program = lowered.programs[0];
  std::vector<Schedule> list;
  if (!is_heavy(region, lowered.anchor, program)) list = schedules(region, lowered.anchor, program);
  std::erase_if(list, [&](const Schedule& schedule) {
    return (schedule.parts > 1 ? Schedule::kPartThreads : schedule.team) > region.most_threads;
  });
  Schedule plain;
  plain.along_fold = lowered.anchor != nullptr && keeps_rows(*lowered.anchor);
  list.push_back(plain);
  std::vector<GeneratedTactic> tactics;
  for (auto it = list.begin(); it != list.end(); ++it) {
    if (std::find(it + 1, list.end(), *it) != list.end()) continue;
    tactics.push_back({{"generated." + it->name(), "generated"}, *it});
  }
  // Without an anchor the plain schedule can be the best, as where sizes are odd.
  if (lowered.anchor != nullptr &&
      (tactics.size() > 1 || is_heavy(region, lowered.anchor, program))) {
    tactics.back().tactic.flags |= TEMPRA_TACTIC_FALLBACK;
  }
  return tactics;
}

std::vector<KernelSource> generate(const Region& region, const Schedule& schedule,
                                   Dialect dialect) {
  Lowered lowered = lower(region);
  if (lowered.staged()) return write_stages(region, *lowered.anchor, dialect);
  std::vector<KernelSource> kernels;
  for (const LoopProgram& program : lowered.programs) {
    Schedule fitted = schedule;
    fitted.lanes = std::min(schedule.lanes, lanes_for(program, schedule.along_fold));
    for (KernelSource& kernel : write_kernels(region, lowered.anchor, program, fitted, dialect)) {
      kernels.push_back(std::move(kernel));
    }
  }
  return kernels;
}

KernelSource generate_elementwise(const Region& region, LoopProgram program, Dialect dialect) {
  merge_loops(program);
  Schedule schedule{lanes_for(program, false)};
  return write_kernels(region, nullptr, program, schedule, dialect)[0];
}

}  // namespace tempra::sdk
