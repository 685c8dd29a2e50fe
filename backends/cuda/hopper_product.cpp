// The host's side of kernels/hopper_product.cu: products with a weight, and convolutions.
#include <algorithm>

#include "base/error.h"
#include "cuda/epilogue.h"
#include "cuda/hopper_operands.h"
#include "cuda/own_kernels.h"
#include "cuda/tactics.h"

namespace tempra::cuda {
namespace {

constexpr const char* kSource =
#include "hopper_product.cu.inc"
    ;

constexpr int kLanes = 8;

void write(Recipe& recipe, const Windows& windows, const HopperTiling& tiling) {
  DType dtype = recipe.graph.dtype(windows.anchor->output());
  Image left = place_left(recipe, windows);
  ir::ValueId weights = pack_weights(recipe, windows, tiling.columns);
  Epilogue epilogue(recipe.region, *windows.anchor, kLanes);

  // The registers that the sums and the arithmetic leave free go to loading the epilogue's
  // operands.
  int sums = tiling.rows * tiling.columns / tiling.groups / 128;
  int spare = tiling.registers() - sums - 40;
  int ahead = std::max(1, spare / std::max(1, epilogue.fetched_registers));
  int stages = tiling.stages(recipe.target, windows.steps());
  std::string source = epilogue.source + tensor_core_source(dtype) + hopper_source() +
                       wgmma_source("multiply", tiling.columns) + windows.definitions();
  source += fmt::format(
      "#define TILE_ROWS {}\n#define TILE_COLUMNS {}\n#define TEAMS {}\n#define GROUPS {}\n"
      "#define SPLIT {}\n#define PAIR {}\n#define STAGES {}\n#define AHEAD {}\n",
      tiling.rows, tiling.columns, tiling.teams, tiling.groups, tiling.split, tiling.pair, stages,
      ahead);
  Function kernel = recipe.function(source + kSource, tiling.threads(),
                                    tiling.shared_memory(stages), tiling.cluster());

  recipe.add(
      [=, target = recipe.target, buffers = epilogue.buffers](Stream& /*stream*/, Symbols symbols) {
        int64_t rows = windows.rows.evaluate(symbols);
        if (rows > INT32_MAX / 2)
          fail(ErrorCode::unsupported, "a product has {} rows, too many for its kernel", rows);
        return PreparedStep{[&, rows, symbols](const Call& call) {
          CUtensorMap map = map_left(windows, left, dtype, tiling.rows,
                                     call.start(left.view, dtype, symbols), symbols);
          char* packed = call.buffer(weights);
          std::array<int, 3> sizes = {static_cast<int>(rows),
                                      static_cast<int>(windows.result[0].evaluate(symbols)),
                                      static_cast<int>(windows.result[1].evaluate(symbols))};
          kernel.launch(call, tiling.blocks(target, rows, windows.columns),
                        GeneratedArguments(call, buffers, symbols)
                            .after({&map, static_cast<void*>(&packed), &sizes}));
        }};
      });
}

Tactics list(const Target& target, const sdk::Region& region, const ir::Node& anchor) {
  auto windows = target.capability == 90 ? Windows::of(region, anchor) : std::nullopt;
  if (!windows || is_plain_convolution(region, anchor) ||
      !Epilogue::fits(region.graph, anchor, kLanes))
    return {};
  // Computing the operand is part of the bargain only where it is copied in any case.
  if (windows->folded_channels == 0 && !is_one_layer(region.graph, anchor)) return {};
  ProductSize size{std::max<int64_t>(windows->rows.evaluate(region.graph.symbols->typical()), 1),
                   windows->columns, windows->steps()};
  Tactics tactics;
  for (const HopperTiling& tiling : promising_tilings(target, size)) {
    tactics.push_back(
        {{"hopper." + tiling.name(), "own"},
         [windows = *windows, tiling](Recipe& recipe) { write(recipe, windows, tiling); }});
  }
  return tactics;
}

}  // namespace

const Family kHopperProduct = {"hopper.", list, nullptr, true};

}  // namespace tempra::cuda
