#include "passes/passes.h"
#include "passes/rules.h"

namespace tempra::passes {
namespace {

struct Pass {
  std::string_view name;
  Rule rule = nullptr;
  int64_t growth_limit = Rewriter::kSmall;
  bool needs_packed_weights = false;
};

// Attention comes after the rows are ordered, which shows where its heads lie, and before the
// weights are folded, which would take its scale. Tables that depend on no input are expanded
// last, as the rules read more from how they are made.
constexpr Pass kPasses[] = {
    {"clean"},
    {"codes", multiply_codes, Rewriter::kSmall, true},
    {"expand", expand_weights, Rewriter::kSmall, true},
    {"composites", recognize_composites},
    {"rows", order_rows},
    {"attention", recognize_attention},
    {"weights", fold_weights},
    {"products", merge_products},
    {"tables", nullptr, 1 << 18},
};

bool is_packed(const ir::Graph& /*graph*/, const Node& node) { return node.op == Op::unpack; }

}  // namespace

ir::Graph simplify(const ir::Graph& graph, const Trace& trace) {
  ir::Graph result = graph;
  for (const Pass& pass : kPasses) {
    if (pass.needs_packed_weights && !ir::any_node(result, is_packed)) continue;
    result = Rewriter::run(result, pass.rule, pass.growth_limit);
    if (trace) trace(pass.name, result);
  }
  return result;
}

}  // namespace tempra::passes
