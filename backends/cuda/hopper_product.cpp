// The host's side of kernels/hopper_product.cu: products with a weight, and convolutions.
#include <algorithm>

#include "base/error.h"
#include "cuda/hopper_weights.h"
#include "cuda/own_kernels.h"
#include "cuda/tactics.h"

namespace tempra::cuda {
namespace {

constexpr const char* kSource =
#include "hopper_product.cu.inc"
    ;

constexpr int kLanes = 8;

void write(Recipe& recipe, const Windows& windows, const std::optional<RowNorm>& norm,
           const HopperTiling& tiling) {
  Image left = norm ? norm->x : place_left(recipe, windows);
  ir::ValueId weights = norm ? pack_weights(recipe, windows, *norm) : pack_weights(recipe, windows);
  GeneratedCode code(recipe.region);
  int fetched = code.add("", Epilogue::of(recipe.graph, *windows.anchor, kLanes).value());
  if (norm && norm->stored) code.add("normalized", *norm->stored);

  // The registers that the sums and the arithmetic leave free go to loading the epilogue's
  // operands.
  int sums = tiling.rows * tiling.columns / tiling.groups / 128;
  int spare = tiling.registers() - sums - (norm ? 56 : 40);
  int ahead = std::max(1, spare / std::max(1, norm ? fetched / 2 + 4 : fetched));
  int stages = tiling.stages(recipe.target, windows.steps());
  std::string source = code.source() +
                       tensor_core_source(recipe.graph.dtype(windows.anchor->output())) +
                       hopper_source() + wgmma_source("multiply", tiling.columns) +
                       windows.source() + (norm ? norm->source(windows) : "");
  source += fmt::format(
      "#define TILE_ROWS {}\n#define TILE_COLUMNS {}\n#define TEAMS {}\n#define GROUPS {}\n"
      "#define SPLIT {}\n#define PAIR {}\n#define STAGES {}\n#define AHEAD {}\n",
      tiling.rows, tiling.columns, tiling.teams, tiling.groups, tiling.split, tiling.pair, stages,
      ahead);
  Function kernel = recipe.function(source + kSource, tiling.threads(),
                                    tiling.shared_memory(stages), tiling.cluster());

  recipe.add(
      [=, target = recipe.target, buffers = code.buffers()](Stream& /*stream*/, Symbols symbols) {
        int64_t blocks = tiling.blocks(target, windows.count_rows(symbols), windows.columns);
        return PreparedStep{[&, blocks, symbols](const Call& call) {
          HopperLaunch it(windows, left, tiling.rows, call, symbols);
          char* packed = call.buffer(weights);
          kernel.launch(call, blocks,
                        GeneratedArguments(call, buffers, symbols)
                            .after({&it.map, static_cast<void*>(&it.start),
                                    static_cast<void*>(&packed), &it.sizes}));
        }};
      });
}

Tactics tactics_for(const Target& target, const sdk::Region& region, const Windows& windows,
                    const std::optional<RowNorm>& norm) {
  ProductSize size{std::max<int64_t>(windows.rows.evaluate(region.graph.symbols->typical()), 1),
                   windows.columns, windows.steps(), !norm,
                   windows.group_width != 0 ? static_cast<int>(windows.step()) : 0};
  Tactics tactics;
  for (const HopperTiling& tiling : promising_tilings(target, size)) {
    tactics.push_back({{(norm ? "hopper.norm." : "hopper.") + tiling.name(), "own"},
                       [=](Recipe& recipe) { write(recipe, windows, norm, tiling); }});
  }
  return tactics;
}

std::optional<Windows> match(const Target& target, const sdk::Region& region,
                             const ir::Node& anchor) {
  auto windows = target.capability == 90 ? Windows::of(region, anchor) : std::nullopt;
  return windows && Epilogue::of(region.graph, anchor, kLanes) &&
                 !is_plain_convolution(region, anchor)
             ? windows
             : std::nullopt;
}

Tactics list(const Target& target, const sdk::Region& region, const ir::Node& anchor) {
  auto windows = match(target, region, anchor);
  // Computing the operand is part of the bargain only where it is copied in any case.
  if (!windows || (windows->folded_channels == 0 && !is_one_layer(region.graph, anchor))) return {};
  return tactics_for(target, region, *windows, std::nullopt);
}

Tactics list_after_norm(const Target& target, const sdk::Region& region, const ir::Node& anchor) {
  auto windows = match(target, region, anchor);
  auto norm = windows ? RowNorm::of(region, *windows) : std::nullopt;
  return norm ? tactics_for(target, region, *windows, norm) : Tactics();
}

}  // namespace

const Family kHopperProduct = {"hopper.", list, nullptr, true};
const Family kHopperNormProduct = {"hopper.norm.", list_after_norm, nullptr, true, 2};

}  // namespace tempra::cuda
