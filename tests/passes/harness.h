#pragma once

#include <gtest/gtest.h>

#include "base/random.h"
#include "ir/text.h"
#include "passes/passes.h"
#include "reference/evaluate.h"
#include "support/values.h"

namespace tempra::passes {

/// Reads "(inputs) { ... }" with two symbols at hand. `$2.5` stands for a float32 scalar.
inline ir::Graph parse(std::string text) {
  std::string scalars;
  for (size_t at = text.find('$'); at != std::string::npos; at = text.find('$')) {
    std::string number = text.substr(at + 1, text.find_first_of(",)", at) - at - 1);
    scalars += fmt::format(" %{0} = constant() value=float32[]{{{0}}} ", number);
    text[at] = '%';
  }
  text.insert(text.find('{') + 1, scalars);
  return ir::parse_text("symbol s0 0 3 99 symbol s1 0 5 99 graph" + text);
}

/// The nodes' names, constants aside.
inline std::string operators(const ir::Graph& graph, bool with_views = true) {
  std::vector<std::string_view> names;
  for (const ir::Node& node : graph.nodes) {
    if (node.op != ir::Op::constant && (with_views || !ir::is_view(node.op)))
      names.push_back(node.name());
  }
  return join(names, " ");
}

inline const ir::Node& find(const ir::Graph& graph, ir::Op op) {
  for (const ir::Node& node : graph.nodes) {
    if (node.op == op) return node;
  }
  fail(ErrorCode::internal, "no {} in\n{}", ir::name(op), ir::to_text(graph));
}

/// Compares the two on seeded inputs.
inline void expect_same_results(const ir::Graph& before, const ir::Graph& after, double tolerance) {
  ir::verify(after);
  ir::Ints symbols = before.symbols->typical();
  std::vector<Tensor> inputs;
  for (ir::ValueId input : before.inputs) {
    inputs.emplace_back(before.dtype(input), evaluate(before.shape(input), symbols));
    fill_random(inputs.back(), input);
  }
  std::vector<Tensor> expected = reference::evaluate(before, inputs, symbols);
  std::vector<Tensor> found = reference::evaluate(after, inputs, symbols);
  for (size_t i = 0; i < expected.size(); ++i) {
    EXPECT_EQ(found.at(i).dtype(), expected[i].dtype());
    EXPECT_LE(relative_error(found[i], expected[i]), tolerance)
        << ir::to_text(before) << ir::to_text(after);
  }
}

inline ir::Graph simplified(const std::string& text) {
  ir::Graph before = parse(text);
  ir::Graph after = simplify(before);
  expect_same_results(before, after, 1e-5);
  return after;
}

}  // namespace tempra::passes
