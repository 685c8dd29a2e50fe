// What ONNX's own tests, in tests/onnx, leave out.
#include <cmath>

#include "base/random.h"
#include "ir/text.h"
#include "reference/evaluate.h"
#include "reference/folding.h"
#include "support/values.h"

namespace tempra::reference {
namespace {

using ir::Opcode;
using testing::expect_error;
using testing::make_tensor;
using testing::Numbers;
using testing::numbers;

TEST(Reference, EdgeCasesOfMaps) {
  struct Case {
    const char* node;
    DType dtype;
    Numbers a, b, expected;
  };
  const Case cases[] = {
      {"div(%a, %b)", DType::int32, {-7, 7, -0x1p31}, {2, 0, -1}, {-3, 0, -0x1p31}},
      {"div(%a, %b)", DType::int64, {-0x1p63, 1, 9}, {-1, 0, -2}, {-0x1p63, 0, -4}},
      {"mod(%a, %b)", DType::int64, {-7, 7, 7}, {3, -3, 0}, {2, -2, 0}},
      {"fmod(%a, %b)", DType::int64, {-7, 7, -0x1p63}, {3, -3, -1}, {-1, 1, 0}},
      {"add(%a, %b)", DType::uint8, {200, 0, 255}, {100, 0, 1}, {44, 0, 0}},
      {"shift_left(%a, %b)", DType::uint8, {1, 1, 129}, {8, 200, 1}, {0, 0, 2}},
      {"round(%a)", DType::float32, {0.5, 1.5, -2.5}, {0, 0, 0}, {0, 2, -2}},
      {"cast(%a) dtype=\"int8\"", DType::float32, {-1.9, 1e9, NAN}, {0, 0, 0}, {-1, 127, 0}},
      {"wrap_index(%a, %b)", DType::int64, {-3, 2, 0}, {3, 3, 1}, {0, 2, 0}},
  };
  for (const Case& c : cases) {
    ir::Graph graph = ir::parse_text(fmt::format(
        "graph(%a: {0}[3], %b: {0}[3]) {{ %y = {1} return %y }}", dtype_name(c.dtype), c.node));
    auto outputs =
        evaluate(graph, {make_tensor(c.dtype, {3}, c.a), make_tensor(c.dtype, {3}, c.b)});
    EXPECT_EQ(numbers(outputs[0]), c.expected) << c.node;
  }
}

TEST(Reference, CompositesEqualTheirDecompositions) {
  for (const char* node :
       {"softmax(%q)", "normalize(%q) center=1 epsilon=0.1", "normalize(%q) center=0 epsilon=0.1",
        "attention(%q, %k, %v) causal=1 guard=0 scale=0.5",
        "attention(%q, %k, %v, %seen) causal=1 guard=1 scale=0.5",
        "attention(%q, %k, %v, %bias) causal=0 guard=0 scale=2.0"}) {
    ir::Graph graph = ir::parse_text(
        fmt::format("graph(%q: float32[2,4,3,5], %k: float32[2,2,4,5], %v: float32[2,2,4,6], "
                    "%seen: bool[2,4,1,4], %bias: float32[3,4]) {{ %y = {} return %y }}",
                    node));
    ir::Graph parts = ir::rewrite(
        graph, [](auto& builder, const auto&, const auto& composite, const auto& inputs) {
          return std::vector{ir::decompose(builder, composite, inputs)};
        });
    std::vector<Tensor> inputs;
    for (ir::ValueId input : graph.inputs) {
      inputs.emplace_back(graph.dtype(input), tempra::evaluate(graph.shape(input)));
      fill_random(inputs.back(), input);
    }
    EXPECT_LT(relative_error(evaluate(parts, inputs)[0], evaluate(graph, inputs)[0]), 1e-6) << node;
  }
}

TEST(Reference, TakesSymbolsShowsValuesAndReportsErrors) {
  ir::Graph graph = ir::parse_text(R"(
    symbol s0 0 1 9
    symbol s1 0 1 9
    graph(%x: float32[s0], %i: int64[]) {
      require() message="too long" values=[max(0, s0 - 3)]
      %y = gather(%x, %i) axis=0
      %z = broadcast(%y) shape=[s1]
      return %z
    })");
  graph.nodes[1].origins = {"lookup"};
  auto run = [&](int64_t length, double index, const Observer& observer = {}) {
    return evaluate(graph,
                    {make_tensor(DType::float32, {length}, {5, 6, 7, 8}),
                     make_tensor(DType::int64, {}, {index})},
                    {0, 2}, observer)[0];
  };
  std::vector<ir::ValueId> seen;
  EXPECT_EQ(numbers(run(3, -1, [&](ir::ValueId id, const Tensor&) { seen.push_back(id); })),
            (Numbers{7, 7}));
  EXPECT_EQ(seen, (std::vector{0, 1, 2, 3}));
  EXPECT_EQ(expect_error(ErrorCode::invalid_argument, {"index 3"}, [&] { run(3, 3); }), "lookup");
  expect_error(ErrorCode::invalid_argument, {"too long"}, [&] { run(4, 0); });
  expect_error(ErrorCode::invalid_argument, {"2 tensors"}, [&] { evaluate(graph, {}); });
}

TEST(Folding, KeepsSizesSymbolic) {
  FoldingBuilder b(std::make_shared<ir::Symbols>());
  Dim n = b.symbols().add({"n", 0, 1, 20});
  ir::ValueId sizes = b.dims({n, n - 7}, {2});
  for (Opcode fn : {Opcode::div, Opcode::mod, Opcode::less, Opcode::equal, Opcode::max}) {
    ir::ValueId result = b.cast(b.map(fn, {sizes, b.scalar(DType::int64, 3)}), DType::int32);
    auto known = b.known(result);
    ASSERT_TRUE(known) << ir::info(fn).name;
    for (int64_t value = 0; value <= 20; ++value) {
      Tensor x = make_tensor(DType::int64, {2},
                             {static_cast<double>(value), static_cast<double>(value - 7)});
      Tensor y = evaluate_node({ir::Op::map, fn}, {x, make_tensor(DType::int64, {}, {3})},
                               {DType::int64, {2}});
      EXPECT_EQ(tempra::evaluate(*known, {&value, 1}),
                (ir::Ints{get_integer(y, 0), get_integer(y, 1)}));
    }
  }
}

TEST(Folding, LeavesLargeResultsAndErrorsToTheRun) {
  FoldingBuilder b(std::make_shared<ir::Symbols>());
  ir::ValueId list = b.iota({4}, 0);
  EXPECT_NE(b.graph().constant(list), nullptr);
  EXPECT_EQ(b.graph().constant(b.iota({100000}, 0)), nullptr);
  EXPECT_EQ(b.graph().constant(b.broadcast(list, {1000, 4})), nullptr);
  EXPECT_EQ(b.graph().constant(b.gather(list, b.scalar(DType::int64, 4), 0)), nullptr);
}

}  // namespace
}  // namespace tempra::reference
