#include "passes/harness.h"

namespace tempra::passes {
namespace {

using ir::Op;

/// `steps` lead from the scores %s to the softmax's operand %t, and `after` from its result %p to
/// the weights %w.
ir::Graph with_scores(std::string_view steps, std::string_view after = "%w = mul(%p, $1)") {
  return simplified(fmt::format(
      R"((%q: float32[s0,2,5,4], %k: float32[s0,2,5,4], %v: float32[s0,2,5,3],
          %keep: bool[s0,1,1,5], %bias: float32[2,5,5]) {{
        %kt = transpose(%k) perm=[0,1,3,2] %s = matmul(%q, %kt)
        %row = iota() axis=0 shape=[5,1] %column = iota() axis=0 shape=[5]
        %past = less_equal(%column, %row) %full = broadcast(%keep) shape=[s0,1,5,5]
        {} %p = softmax(%t) {} %y = matmul(%w, %v) return %y }})",
      steps, after));
}

std::string describe(const ir::Graph& graph) {
  const ir::Node& node = find(graph, Op::attention);
  return fmt::format("{:.3}{}{}{}", node.real("scale"),
                     node.integer("causal") != 0 ? " causal" : "",
                     node.integer("guard") != 0 ? " guard" : "",
                     node.inputs.size() == 4 ? " " + graph.type(node.inputs[3]).text() : "");
}

TEST(Attention, Masks) {
  const std::pair<const char*, const char*> cases[] = {
      {"%t = div(%s, $2)", "0.5"},
      {"%a = mul(%s, $0.5) %t = add(%bias, %a)", "0.5 float32[1,2,5,5]"},
      {"%a = add(%s, %bias) %t = mul(%a, $0.5)", "0.5 float32[1,2,5,5]"},
      {"%m = select(%full, $0, $-inf) %t = add(%s, %m)", "1 bool[s0,1,1,5]"},
      {"%m = select(%full, $0, $-1e38) %t = add(%s, %m)", "1 float32[s0,1,1,5]"},
      {"%t = select(%full, $-inf, %s)", "1 bool[s0,1,1,5]"},
      {"%t = select(%full, %s, $-1e9)", "1 float32[s0,1,1,5]"},
      {"%t = select(%past, %s, $-1e4)", "1 causal"},
      {"%m = select(%past, $0, $-1e38) %t = add(%s, %m)", "1 causal"},
      {"%both = bit_and(%past, %full) %t = select(%both, %s, $-inf)", "1 causal bool[s0,1,1,5]"},
      {"%earlier = less(%column, %row) %t = select(%earlier, %s, $-inf)", "1 bool[1,1,5,5]"},
      {"%a = add(%s, %bias) %t = select(%full, %a, $-1e38)", "1 float32[s0,2,5,5]"},
      {"%m = broadcast($0) shape=[s0,1,5,5] %t = add(%s, %m)", "1"},
  };
  for (auto [steps, expected] : cases) EXPECT_EQ(describe(with_scores(steps)), expected) << steps;
}

TEST(Attention, TheGuardStaysWhereARowCanBeHidden) {
  const char* guard = "%n = is_nan(%p) %w = select(%n, $0, %p)";
  EXPECT_EQ(describe(with_scores("%t = select(%past, $-inf, %s)", guard)), "1 guard bool[1,1,5,5]");
  EXPECT_EQ(describe(with_scores("%t = select(%full, %s, $-1e38)", guard)), "1 float32[s0,1,1,5]");
}

TEST(Attention, LookalikesStay) {
  for (const char* steps :
       {"%t = select(%full, %s, $-3)", "%t = tanh(%s)", "%t = mul(%s, %bias)"}) {
    EXPECT_EQ(operators(with_scores(steps)).find("attention"), std::string::npos) << steps;
  }
}

TEST(Attention, HeadsFoldedIntoTheBatch) {
  ir::Graph graph = simplified(R"((%x: float32[s0,s1,8], %keep: bool[s0,s1]) {
    %a = reshape(%x) shape=[s0,s1,2,4] %b = transpose(%a) perm=[0,2,1,3]
    %h = reshape(%b) shape=[2*s0,s1,4] %q = mul(%h, $0.5)
    %c = mul(%h, $0.25) %k = transpose(%c) perm=[0,2,1] %s = matmul(%q, %k)
    %d = reshape(%keep) shape=[s0,1,1,s1] %e = broadcast(%d) shape=[s0,2,1,s1]
    %m = reshape(%e) shape=[2*s0,1,s1] %t = select(%m, %s, $-inf)
    %p = softmax(%t) %y = matmul(%p, %h) return %y })");
  EXPECT_EQ(operators(graph, false), "attention");
  EXPECT_EQ(describe(graph), "0.125 bool[s0,1,1,s1]");
}

TEST(Attention, RepeatedHeadsAndASymbolicCausalMask) {
  ir::Graph graph = simplified(R"((%q: float32[2,6,s0,4], %kv: float32[2,2,1,s0+s1,4]) {
    %a = broadcast(%kv) shape=[2,2,3,s0+s1,4] %v = reshape(%a) shape=[2,6,s0+s1,4]
    %k = transpose(%v) perm=[0,1,3,2] %s = matmul(%q, %k)
    %i = iota() axis=0 shape=[s0,1] %past = dims() shape=[] values=[s1] %row = add(%i, %past)
    %column = iota() axis=0 shape=[s0+s1] %future = less(%row, %column)
    %t = select(%future, $-inf, %s) %p = softmax(%t) %y = matmul(%p, %v) return %y })");
  EXPECT_EQ(operators(graph), "reshape attention");
  EXPECT_EQ(describe(graph), "1 causal");
}

}  // namespace
}  // namespace tempra::passes
