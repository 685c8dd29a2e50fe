// A developer's tool: prints a model's simplified IR, and can check it against the imported one.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <map>

#include "base/dtype.h"
#include "base/error.h"
#include "base/random.h"
#include "ir/text.h"
#include "onnx/import.h"
#include "passes/passes.h"
#include "reference/evaluate.h"

namespace tempra {
namespace {

template <typename Step>
ir::Graph timed(std::string_view name, Step step) {
  auto start = std::chrono::steady_clock::now();
  ir::Graph graph = step();
  std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
  fmt::print(stderr, "{} {:.2f} s, ", name, time.count());
  ir::verify(graph);
  return graph;
}

void compare(const ir::Graph& before, const ir::Graph& after) {
  // A batch of one would hide mistakes in the order of axes.
  std::vector<int64_t> symbols = before.symbols->typical();
  for (int64_t& value : symbols) value = value == 1 ? 2 : std::min<int64_t>(value, 37);
  std::vector<Tensor> inputs;
  for (ir::ValueId input : before.inputs) {
    inputs.emplace_back(before.dtype(input), evaluate(before.shape(input), symbols));
    fill_random(inputs.back(), inputs.size());
  }
  std::vector<Tensor> expected = reference::evaluate(before, inputs);
  std::vector<Tensor> found = reference::evaluate(after, inputs);
  for (size_t i = 0; i < found.size(); ++i) {
    fmt::print(stderr, "error {:.1e}, ", relative_error(found[i], expected[i]));
  }
}

void show(const std::vector<std::string_view>& arguments) {
  ir::Graph imported = timed("import", [&] { return onnx::import_file(arguments[0]); });
  ir::Graph graph = timed("simplify", [&] { return passes::simplify(imported); });
  for (std::string_view argument : std::span(arguments).subspan(1)) {
    if (argument == "check") {
      compare(imported, graph);
    } else if (auto dtype = dtype_from_name(argument)) {
      graph = timed(argument, [&] { return passes::set_precision(graph, *dtype); });
    } else {
      fail(ErrorCode::invalid_argument, "expected check or a dtype, found {}", quote(argument));
    }
  }
  std::map<std::string_view, int> counts;
  for (const ir::Node& node : graph.nodes) ++counts[node.name()];
  fmt::print(stderr, "{}\n", join(counts, " ", [](const auto& entry) {
               return fmt::format("{}:{}", entry.first, entry.second);
             }));
  fmt::print("{}", ir::to_text(graph));
}

}  // namespace
}  // namespace tempra

int main(int count, char** arguments) try {
  if (count < 2) {
    std::fputs("usage: show_ir MODEL.onnx [float16|bfloat16|float64] [check]\n", stderr);
    return 2;
  }
  tempra::show({arguments + 1, arguments + count});
} catch (const tempra::Error& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
