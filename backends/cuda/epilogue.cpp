#include "cuda/epilogue.h"

#include <array>

#include "base/error.h"
#include "cuda/product.h"

namespace tempra::cuda {
namespace {

constexpr int kRowAxis = 0;
constexpr int kColumnAxis = 1;

std::optional<sdk::LoopProgram> lower(const ir::Graph& graph, const ir::Node& anchor) {
  ir::Ints order = result_order(graph, anchor);
  auto program = sdk::lower_epilogue({graph}, anchor, {graph.outputs[0]}, order);
  if (!program) return std::nullopt;
  for (sdk::Loop& loop : program->loops)
    loop.axis = loop.axis == order.back() ? kColumnAxis : kRowAxis;
  sdk::merge_loops(*program, false);
  return program;
}

}  // namespace

bool Epilogue::fits(const ir::Graph& graph, const ir::Node& anchor, int lanes) {
  auto program = lower(graph, anchor);
  return program && !program->loops.empty() && program->loops.back().axis == kColumnAxis &&
         program->loops.back().extent.divisible_by(lanes);
}

Epilogue::Epilogue(const sdk::Region& region, const ir::Node& anchor, int lanes) {
  sdk::LoopProgram program = lower(region.graph, anchor).value();
  sdk::Printer printer(region, program, static_cast<int>(program.loops.size()) - 1, lanes);
  std::array<std::vector<int>, 2> loops;
  for (size_t k = 0; k < program.loops.size(); ++k)
    loops[program.loops[k].axis].push_back(static_cast<int>(k));
  std::string opening = printer.bindings() + printer.counters(loops[kRowAxis], "row") +
                        printer.counters(loops[kColumnAxis], fmt::format("column / {}", lanes));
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
    fetched_registers += static_cast<int>(dtype_size(dtype)) * lanes / 4;
  }
  buffers = printer.buffers();
  source = printer.prelude(sdk::Dialect::cuda) +
           fmt::format(
               "#define PARAMETERS {}\n#define ARGUMENTS {}\nstruct Fetched {{\n{}}};\n"
               "FUNCTION void fetch(Fetched& fetched, idx row, u32 column, PARAMETERS) {{\n{}{}}}\n"
               "FUNCTION void finish(const float (&values)[{}], const Fetched& fetched, idx row, "
               "u32 column, PARAMETERS) {{\n{}{}{}}}\n",
               printer.parameters(), printer.arguments(), members, opening, fetches, lanes, opening,
               body, printer.stores());
}

}  // namespace tempra::cuda
