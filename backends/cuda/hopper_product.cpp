// The host's side of kernels/hopper_product.cu: products with a weight, and convolutions.
#include <algorithm>

#include "base/error.h"
#include "cuda/hopper_operands.h"
#include "cuda/own_kernels.h"
#include "cuda/tactics.h"

namespace tempra::cuda {
namespace {

constexpr const char* kSource =
#include "hopper_product.cu.inc"
    ;

constexpr int kLanes = 8;
constexpr int kRowAxis = 0;
constexpr int kColumnAxis = 1;

/// The region's epilogue over rows and columns, where it can go 8 columns at a time.
std::optional<sdk::LoopProgram> lower_epilogue(const ir::Graph& graph, const ir::Node& anchor) {
  ir::Ints order = result_order(graph, anchor);
  auto program = sdk::lower_epilogue({graph}, anchor, {graph.outputs[0]}, order);
  if (!program) return std::nullopt;
  for (sdk::Loop& loop : program->loops)
    loop.axis = loop.axis == order.back() ? kColumnAxis : kRowAxis;
  sdk::merge_loops(*program, false);
  bool fits = !program->loops.empty() && program->loops.back().axis == kColumnAxis &&
              program->loops.back().extent.divisible_by(kLanes);
  return fits ? program : std::nullopt;
}

struct Epilogue {
  std::string source;
  int fetched_registers = 0;  // For each chunk.
};

Epilogue print_epilogue(const sdk::Printer& printer) {
  const sdk::LoopProgram& program = printer.program();
  std::array<std::vector<int>, 2> loops;
  for (size_t k = 0; k < program.loops.size(); ++k)
    loops[program.loops[k].axis].push_back(static_cast<int>(k));
  std::string opening = printer.bindings() + printer.counters(loops[kRowAxis], "row") +
                        printer.counters(loops[kColumnAxis], fmt::format("column / {}", kLanes));
  Epilogue epilogue;
  std::string members;
  std::string fetches;
  std::string body = printer.define(program.anchor, "values[l]");
  for (sdk::Register r = program.anchor + 1; r < std::ssize(program.instructions); ++r) {
    if (!printer.is_plain_vector_load(r)) {
      body += printer.instruction(r);
      continue;
    }
    DType dtype = program.instructions[r].dtype;
    members += fmt::format("{} v{};\n", printer.vector_type(dtype), r);
    fetches += fmt::format("fetched.v{} = {};\n", r, printer.vector_load(r));
    body += printer.unpack(r, fmt::format("fetched.v{}", r));
    epilogue.fetched_registers += static_cast<int>(dtype_size(dtype)) * kLanes / 4;
  }
  epilogue.source = fmt::format(
      "#define PARAMETERS {}\n#define ARGUMENTS {}\nstruct Fetched {{\n{}}};\n"
      "FUNCTION void fetch(Fetched& fetched, u32 row, u32 column, PARAMETERS) {{\n{}{}}}\n"
      "FUNCTION void finish(const float (&values)[8], const Fetched& fetched, u32 row, u32 column, "
      "PARAMETERS) {{\n{}{}{}}}\n",
      printer.parameters(), printer.arguments(), members, opening, fetches, opening, body,
      printer.stores());
  return epilogue;
}

void write(Recipe& recipe, const Windows& windows, const HopperTiling& tiling) {
  DType dtype = recipe.graph.dtype(windows.anchor->output());
  Image left = place_left(recipe, windows);
  ir::ValueId weights = pack_weights(recipe, windows, tiling.columns);
  sdk::LoopProgram program = lower_epilogue(recipe.graph, *windows.anchor).value();
  sdk::Printer printer(recipe.region, program, static_cast<int>(program.loops.size()) - 1, kLanes);
  Epilogue epilogue = print_epilogue(printer);

  // The registers that the sums and the arithmetic leave free go to loading the epilogue's
  // operands.
  int sums = tiling.rows * tiling.columns / tiling.groups / 128;
  int spare = (tiling.persistent() ? 232 : 168) - sums - 40;
  int ahead = std::max(1, spare / std::max(1, epilogue.fetched_registers));
  int stages = tiling.stages(recipe.target, windows.steps());
  std::string source = printer.prelude(sdk::Dialect::cuda) + tensor_core_source(dtype) +
                       hopper_source() + wgmma_source("multiply", tiling.columns) +
                       epilogue.source + windows.definitions();
  source += fmt::format(
      "#define TILE_ROWS {}\n#define TILE_COLUMNS {}\n#define TEAMS {}\n#define GROUPS {}\n"
      "#define SPLIT {}\n#define PAIR {}\n#define STAGES {}\n#define AHEAD {}\n",
      tiling.rows, tiling.columns, tiling.teams, tiling.groups, tiling.split, tiling.pair, stages,
      ahead);
  Function kernel = recipe.function(source + kSource, tiling.threads(),
                                    tiling.shared_memory(stages), tiling.cluster());

  recipe.add([=, target = recipe.target, buffers = printer.buffers()](Stream& /*stream*/,
                                                                      Symbols symbols) {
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
  if (!windows || is_plain_convolution(region, anchor) || !lower_epilogue(region.graph, anchor))
    return {};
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

const Family kHopperProduct = {"hopper.", list};

}  // namespace tempra::cuda
