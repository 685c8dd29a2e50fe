#include "passes/harness.h"

namespace tempra::passes {
namespace {

/// Each node that computes floats, with the bits that it computes in.
std::string widths(const ir::Graph& graph) {
  std::vector<std::string> items;
  for (const ir::Node& node : graph.nodes) {
    if (node.inputs.empty() || node.is(ir::Opcode::cast) || ir::is_view(node.op)) continue;
    items.push_back(fmt::format("{}{}", node.name(), dtype_size(graph.dtype(node.output())) * 8));
  }
  return join(items, " ");
}

ir::Graph converted(std::string_view body, DType dtype, double tolerance) {
  ir::Graph before = parse(fmt::format(
      "(%x: float32[s0,8], %mask: int64[s0,8]) {{ %w = constant() value=float32[8,8]{{...}} "
      "%h = matmul(%x, %w) %m = cast(%mask) dtype=\"float32\" {} return %y }}",
      body));
  ir::Graph after = set_precision(before, dtype);
  expect_same_results(before, after, tolerance);
  return after;
}

TEST(Precision, KeepsWideWhatHalvesWouldSpoil) {
  const std::pair<const char*, const char*> cases[] = {
      {"%a = mul(%h, $0.3) %y = relu(%a)", "matmul16 mul16 relu16"},
      {"%a = mul(%m, $-1e12) %b = add(%h, %a) %p = softmax(%b) %y = matmul(%p, %w)",
       "matmul16 mul32 add32 softmax32 matmul16"},
      {"%a = min(%h, $3e38) %y = exp(%a)", "matmul16 min32 exp16"},
      {"%i = iota() axis=1 shape=[1,4001] %j = slice(%i) shape=[1,8] starts=[0,3993] steps=[1,1] "
       "%f = cast(%j) dtype=\"float32\" %k = constant() value=float32[8]{...} %a = mul(%f, %k) "
       "%s = sin(%a) %b = mul(%h, %s) %y = exp(%b)",
       "matmul16 mul32 sin32 mul32 exp16"},
      {"%y = matmul(%m, %w)", "matmul16"},
      {"%z = relu(%h) %a = add(%z, $1e-12) %l = log(%a) %y = matmul(%l, %w)",
       "matmul16 relu16 add32 log32 matmul16"},
      {"%a = mul(%h, $1000) %b = mul(%a, %a) %s = reduce(%b) axes=[1] reduction=\"sum\" "
       "%r = sqrt(%s) %d = div(%a, %r) %y = exp(%d)",
       "matmul16 mul16 mul32 reduce32 sqrt32 div32 exp16"},
  };
  for (auto [body, expected] : cases)
    EXPECT_EQ(widths(converted(body, DType::float16, 3e-3)), expected);
}

TEST(Precision, OtherTypes) {
  const char* body = "%a = mul(%m, $-3.4028235e38) %b = add(%h, %a) %p = softmax(%b) %y = exp(%p)";
  EXPECT_EQ(widths(converted(body, DType::bfloat16, 2e-2)), "matmul16 mul32 add32 softmax32 exp16");
  EXPECT_EQ(widths(converted(body, DType::float64, 1e-6)), "matmul64 mul64 add64 softmax64 exp64");
  EXPECT_EQ(operators(converted(body, DType::float32, 0)), "matmul cast mul add softmax exp");
  testing::expect_error(ErrorCode::invalid_argument, {"int8"},
                        [&] { converted(body, DType::int8, 0); });
}

TEST(Precision, AttentionTakesAMaskThatIsAnInputAsItIs) {
  ir::Graph graph = set_precision(parse(R"((%q: float32[1,2,3,4], %mask: float32[3]) {
    %m = reshape(%mask) shape=[1,1,1,3]
    %y = attention(%q, %q, %q, %m) causal=0 guard=0 scale=1.0 return %y })"),
                                  DType::float16);
  EXPECT_EQ(widths(graph), "attention16");
  EXPECT_EQ(operators(graph), "cast reshape attention cast");
}

TEST(Precision, HugeValuesStayWideInSubgraphs) {
  ir::Graph graph = converted(R"(%a = mul(%m, $-1e12) %c = constant() value=bool[]{1}
    %b = if(%c, %h, %a) then=graph(%p: float32[s0,8], %q: float32[s0,8]) { %e = exp(%p) %r = add(%e, %q) return %r }
      else=graph(%p: float32[s0,8], %q: float32[s0,8]) { return %p } : float32[s0,8]
    %y = neg(%b))",
                              DType::float16, 1e-3);
  EXPECT_EQ(widths(graph), "matmul16 mul32 if32 neg32");
  EXPECT_EQ(widths(find(graph, ir::Op::if_).graph("then")), "exp16 add32");
}

}  // namespace
}  // namespace tempra::passes
