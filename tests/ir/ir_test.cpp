#include "ir/binary.h"
#include "ir/builder.h"
#include "ir/text.h"
#include "support/values.h"

namespace tempra::ir {
namespace {

using testing::expect_error;

constexpr std::string_view kGraph = R"(symbol s0 "a \22batch\22" 1 8 32
symbol s1 "" 0 1 32
graph(%0 "x": float32[s0,3], %1 "c": bool[]) {
  %2 = constant() value=float32[3]{1,-inf,0.25} : float32[3]
  %3 = add(%0, %2) : float32[s0,3]
  require() message="too long" values=[max(0, s0 - 16)]
  %4 = normalize(%3) center=1 epsilon=1e-05 : float32[s0,3]
  %5 = if(%1, %4) else=graph(%0: float32[s0,3]) {
    return %0
  } then=graph(%0: float32[s0,3]) {
    %1 = slice(%0) shape=[floor_div(s0, 2),3] starts=[0,0] steps=[2,1] : float32[floor_div(s0, 2),3]
    return %1
  } : float32[s1,3]
  return %5 "y"
}
)";

TEST(Ir, TextAndBinaryRoundTrip) {
  Graph graph = parse_text(kGraph);
  verify(graph);
  EXPECT_EQ(to_text(graph), kGraph);
  graph.nodes[1].origins = {"first", "second"};
  Graph copy = from_binary(to_binary(graph));
  EXPECT_EQ(to_text(copy), kGraph);
  EXPECT_EQ(copy.nodes[1].origins, graph.nodes[1].origins);
}

TEST(Ir, BinaryHoldsNoSizeOfOver32Bits) {
  auto read = [](std::string_view range) {
    return from_binary(to_binary(
        parse_text(fmt::format("symbol s0 {} graph(%x: float32[2]) {{ return %x }}", range))));
  };
  EXPECT_EQ(read("-2147483647 1 2147483647").symbols->table[0].upper, 2147483647);
  EXPECT_THROW(read("0 1 2147483648"), Error);
  EXPECT_THROW(read("-2147483648 1 2"), Error);
}

TEST(Ir, DamagedBinaryIsAnErrorOrAValidGraph) {
  std::string bytes = to_binary(parse_text(kGraph));
  int refused = 0;
  for (size_t i = 0; i < bytes.size() * 8; ++i) {
    std::string damaged = bytes;
    damaged[i / 8] = static_cast<char>(damaged[i / 8] ^ (1 << i % 8));
    std::optional<Graph> graph;
    try {
      graph = from_binary(damaged);
    } catch (const Error&) {
      ++refused;
    }
    if (graph) verify(*graph);
  }
  EXPECT_GT(refused, 0);
}

TEST(Ir, OperatorsCheckTheirOperands) {
  const std::pair<const char*, const char*> cases[] = {
      {"add(%x, %i)", "matching dtypes"},
      {"add(%x, %y)", "broadcast"},
      {"exp(%i)", "floats"},
      {"matmul(%x, %x)", "columns"},
      {"reshape(%x) shape=[7]", "as many elements"},
      {"transpose(%x) perm=[0,0]", "permutation"},
      {"slice(%x) shape=[2,2] starts=[0,2] steps=[1,1]", "within"},
      {"gather(%x, %x) axis=0", "indices"},
      {"concat(%x, %y) axis=0", "differ only"},
      {"reduce(%x) axes=[2] reduction=\"sum\"", "axes"},
      {"normalize(%x) center=1", "epsilon"},
      {"require() values=[1]", "message"},
  };
  for (auto [node, word] : cases) {
    expect_error(ErrorCode::invalid_model, {word}, [node = node] {
      parse_text(fmt::format(
          "graph(%x: float32[2,3], %y: float32[3,2], %i: int64[3]) {{ %z = {} return %z }}", node));
    });
  }
}

TEST(Ir, FinishKeepsOnlyWhatIsNeeded) {
  Builder b;
  ValueId n = b.input({DType::int64, {1}});
  b.map(Opcode::neg, {n});
  b.bind(n, {});
  b.output(b.iota(b.bind(n, {}), 0));
  Graph graph = std::move(b).finish();
  EXPECT_EQ(join(graph.nodes, " ", [](const Node& node) { return node.name(); }), "bind iota");
  EXPECT_EQ(graph.nodes[0].ints("symbols"), Ints{1});
}

}  // namespace
}  // namespace tempra::ir
