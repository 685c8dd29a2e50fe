#include <algorithm>
#include <numeric>
#include <random>

#include "ir/builder.h"
#include "passes/harness.h"

namespace tempra::passes {
namespace {

using ir::Op;

struct Case {
  const char* body;  ///< It reads %x and gives %y.
  const char* after;
};

void check(std::string_view inputs, std::initializer_list<Case> cases) {
  for (const Case& c : cases) {
    ir::Graph graph = simplified(fmt::format("({}) {{ {} return %y }}", inputs, c.body));
    EXPECT_EQ(operators(graph), c.after) << c.body << "\n" << ir::to_text(graph);
  }
}

TEST(Simplify, Identities) {
  check("%x: float32[s0,4], %c: bool[4]",
        {
            {"%a = mul($1, %x) %y = add(%a, $0)", ""},
            {"%a = exp(%x) %b = exp(%x) %y = add(%a, %b)", "exp add"},
            {"%a = add($1, $2) %y = mul(%x, %a)", "mul"},
            {"%a = cast(%x) dtype=\"float64\" %y = cast(%a) dtype=\"float32\"", ""},
            {"%a = cast(%x) dtype=\"float16\" %y = cast(%a) dtype=\"float32\"", "cast cast"},
            {"%t = constant() value=bool[4]{1,1,1,1} %y = select(%t, %x, $2)", ""},
            {"%n = bit_not(%c) %y = select(%n, %x, $2)", "select"},
            {"%y = max($0, %x)", "relu"},
            {"%n = less(%x, $0) %y = select(%n, $0, %x)", "relu"},
            {"%s = reduce(%x) axes=[1] reduction=\"sum\" %y = mul(%s, $0.25)", "reduce"},
            {"%s = reduce(%x) axes=[1] reduction=\"sum\" %y = mul(%s, $0.26)", "reduce mul"},
            {"%b = broadcast(%x) shape=[7,s0,4] %y = exp(%b)", "exp broadcast"},
            {"%b = broadcast(%c) shape=[s0,4] %y = select(%b, %x, $2)", "select"},
        });
}

TEST(Simplify, GathersOfRanges) {
  check("%x: float32[s0,s1], %t: float32[8,2]",
        {
            {"%i = constant() value=int64[3]{1,3,5} %y = gather(%t, %i) axis=0", "slice"},
            {"%i = constant() value=int64[3]{1,3,4} %y = gather(%t, %i) axis=0", "gather"},
            {"%i = constant() value=int64[3]{-1,0,1} %y = gather(%t, %i) axis=0", "gather"},
            {"%i = constant() value=int64[2,2]{0,4,1,5} %y = gather(%t, %i) axis=0",
             "reshape slice transpose"},
            {"%i = constant() value=int64[1]{-1} %y = gather(%x, %i) axis=1", "require slice"},
            {"%i = iota() axis=0 shape=[s1] %y = gather(%t, %i) axis=0", "require slice"},
            {"%f = reshape(%x) shape=[s0*s1] %r = iota() axis=0 shape=[s0,1] %c = iota() axis=0 "
             "shape=[s1] "
             "%n = dims() shape=[] values=[s1] %a = mul(%r, %n) %i = add(%c, %a) %y = gather(%f, "
             "%i) axis=0",
             ""},
        });
}

TEST(Simplify, Activations) {
  check("%x: float32[s0,4]",
        {
            {"%a = div(%x, $1.4142135) %b = erf(%a) %c = add(%b, $1) %d = mul(%x, %c) %y = mul(%d, "
             "$0.5)",
             "gelu"},
            {"%a = mul(%x, $0.70710678) %b = erf(%a) %c = mul(%b, $0.5) %d = add($0.5, %c) %y = "
             "mul(%d, %x)",
             "gelu"},
            {"%a = div(%x, $1.5) %b = erf(%a) %c = add(%b, $1) %d = mul(%x, %c) %y = mul(%d, $0.5)",
             "div erf add mul mul"},
            {"%p = pow(%x, $3) %a = mul(%p, $0.044715) %b = add(%x, %a) %c = mul(%b, $0.7978846) "
             "%t = tanh(%c) "
             "%d = add(%t, $1) %h = mul(%x, $0.5) %y = mul(%h, %d)",
             "gelu_tanh"},
            {"%m = reduce(%x) axes=[1] reduction=\"max\" %d = sub(%x, %m) %e = exp(%d) "
             "%s = reduce(%e) axes=[1] reduction=\"sum\" %y = div(%e, %s)",
             "softmax"},
            {"%e = exp(%x) %s = reduce(%e) axes=[0] reduction=\"sum\" %r = div($1, %s) %y = "
             "mul(%r, %e)",
             "transpose softmax transpose"},
        });
}

TEST(Simplify, Norms) {
  check("%x: float32[s0,3,4]",
        {
            {"%m = reduce(%x) axes=[2] reduction=\"mean\" %d = sub(%x, %m) %p = pow(%d, $2) "
             "%v = reduce(%p) axes=[2] reduction=\"mean\" %e = add(%v, $0.01) %s = sqrt(%e) %y = "
             "div(%d, %s)",
             "normalize"},
            {"%p = mul(%x, %x) %t = reduce(%p) axes=[1,2] reduction=\"sum\" %v = div(%t, $12) "
             "%e = add($0.01, %v) %r = pow(%e, $-0.5) %y = mul(%r, %x)",
             "reshape normalize reshape"},
            {"%m = reduce(%x) axes=[2] reduction=\"mean\" %p = mul(%x, %x) %q = reduce(%p) "
             "axes=[2] reduction=\"mean\" "
             "%n = mul(%m, %m) %v = sub(%q, %n) %e = add(%v, $0.01) %s = sqrt(%e) %d = sub(%x, %m) "
             "%y = div(%d, %s)",
             "normalize"},
            {"%m = reduce(%x) axes=[1] reduction=\"mean\" %d = sub(%x, %m) %p = mul(%d, %d) "
             "%v = reduce(%p) axes=[2] reduction=\"mean\" %s = sqrt(%v) %y = div(%d, %s)",
             "reduce sub normalize"},
        });
}

TEST(Simplify, Convolutions) {
  std::string conv =
      "%w = constant() value=float32[4,2,3,3]{...} %k = constant() value=float32[4,1,1]{...} "
      "%c = conv(%p, %w) after=[0,1] before=[0,0] dilations=[1,1] groups=1 strides=[2,1] ";
  std::string zeros = "%p = pad(%x, $0) after=[0,0,1,2] before=[0,0,1,0] " + conv;
  check(
      "%x: float32[s0,2,6,5]",
      {
          {(zeros + "%a = add(%c, %k) %b = sub(%a, $2) %d = div(%b, %k) %y = add(%k, %d)").c_str(),
           "conv add"},
          {(zeros + "%a = mul(%c, %k) %y = add(%a, %c)").c_str(), "conv mul add"},
          {(zeros + "%r = constant() value=float32[6]{...} %y = mul(%c, %r)").c_str(), "conv mul"},
          {("%p = pad(%x, $1) after=[0,0,1,2] before=[0,0,1,0] " + conv + "%y = mul(%c, %k)")
               .c_str(),
           "pad conv"},
          {"%s = window_reduce(%x) after=[0,0] before=[0,0] dilations=[1,1] reduction=\"sum\" "
           "strides=[1,1] window=[6,5] "
           "%y = div(%s, $30)",
           "reduce"},
      });
}

TEST(Simplify, ProductsRunOnStoredRows) {
  ir::Graph graph = simplified(R"((%x: float32[s0,s1,4]) {
    %t = transpose(%x) perm=[1,0,2] %r = reshape(%t) shape=[s0*s1,4]
    %w = constant() value=float32[4,6]{...} %b = constant() value=float32[6]{...}
    %p = matmul(%r, %w) %a = add(%p, %b) %s = mul(%a, %b)
    %u = reshape(%s) shape=[s1,s0,6] %y = transpose(%u) perm=[1,0,2]
    return %y })");
  EXPECT_EQ(operators(graph), "matmul add");
}

TEST(Simplify, MergesProductsAndKeepsOrigins) {
  ir::Graph before = parse(R"((%x: float32[s0,4]) {
    %w1 = constant() value=float32[4,2]{...} %w2 = constant() value=float32[4,3]{...}
    %b = constant() value=float32[2]{...}
    %q = matmul(%x, %w1) %biased = add(%b, %q) %k = matmul(%x, %w2)
    %same = mul(%k, $1) %e = exp(%same) %s = reduce(%e) axes=[1] reduction="sum" %y = div(%e, %s)
    return %biased, %y })");
  for (size_t i = 0; i < before.nodes.size(); ++i) before.nodes[i].origins = {std::to_string(i)};
  std::vector<std::string> traced;
  ir::Graph after =
      simplify(before, [&](std::string_view pass, const ir::Graph&) { traced.emplace_back(pass); });
  expect_same_results(before, after, 1e-6);
  EXPECT_EQ(operators(after), "matmul add slice slice softmax");
  EXPECT_EQ(traced.at(0), "clean");
  std::set<std::string> origins;
  for (const ir::Node& node : after.nodes) origins.insert(node.origins.begin(), node.origins.end());
  for (size_t i = 1; i < before.nodes.size(); ++i)
    EXPECT_TRUE(origins.contains(std::to_string(i))) << i;
}

TEST(Simplify, ReachesIntoSubgraphs) {
  ir::Graph graph = simplified(R"((%c: bool[], %x: float32[4]) {
    %y = if(%c, %x) then=graph(%a: float32[4]) { %b = neg(%a) %d = neg(%b) return %d }
                    else=graph(%a: float32[4]) { %b = exp(%a) return %b } : float32[4]
    return %y })");
  EXPECT_EQ(operators(find(graph, Op::if_).graph("then")), "");
}

/// A random view of `x`, whose sizes are products of small primes and symbols.
ir::ValueId random_view(ir::Builder& b, ir::ValueId x, std::mt19937& random) {
  Shape shape = b.shape(x);
  auto axis = static_cast<int64_t>(random() % shape.size());
  Dim size = shape[axis];
  int64_t factor = 1 + static_cast<int64_t>(random() % 3);
  switch (random() % 6) {
    case 0:
      if (!size.divisible_by(factor)) return x;
      shape[axis] = floor_div(size, factor);
      shape.insert(shape.begin() + axis + static_cast<int64_t>(random() % 2), factor);
      return b.reshape(x, shape);
    case 1:
      if (axis == 0) return x;
      shape[axis - 1] = shape[axis - 1] * size;
      shape.erase(shape.begin() + axis);
      return b.reshape(x, shape);
    case 2:
      if (size == 1) shape[axis] = factor;
      return b.broadcast(x, shape);
    case 3: {
      Shape starts(shape.size(), 0);
      ir::Ints steps(shape.size(), 1);
      starts[axis] = size.lower() > 1 ? static_cast<int64_t>(random() % size.lower()) : 0;
      shape[axis] = ceil_div(size - starts[axis], random() % 2 == 0 ? factor : 3);
      steps[axis] = factor;
      if (random() % 4 == 0) {
        starts[axis] = size - 1 - starts[axis];
        steps[axis] = -factor;
      }
      return b.slice(x, starts, steps, shape);
    }
    default: {
      ir::Ints perm(shape.size());
      std::iota(perm.begin(), perm.end(), 0);
      std::shuffle(perm.begin(), perm.end(), random);
      return b.transpose(x, perm);
    }
  }
}

TEST(Simplify, RandomViewsKeepTheirMeaning) {
  std::mt19937 random(1);
  size_t nodes[2] = {};
  for (int round = 0; round < 3000 && !HasFailure(); ++round) {
    ir::Builder b;
    Shape shape = {round % 2 == 0 ? b.symbols().add({"", 0, 4, 9}) : 4, 6, 1, 12};
    ir::ValueId table = b.input({DType::float32, {2, 12}});
    ir::ValueId x = round % 3 == 0 ? b.iota(shape, round % 4) : b.input({DType::float32, shape});
    for (int i = 0; i < 10; ++i) x = random_view(b, x, random);
    b.output(round % 3 == 0 ? b.gather(table, x, 1) : b.map(ir::Opcode::neg, {x}));
    ir::Graph before = std::move(b).finish();
    ir::Graph after = simplify(before);
    expect_same_results(before, after, 0);
    nodes[0] += before.nodes.size();
    nodes[1] += after.nodes.size();
  }
  EXPECT_LT(nodes[1], nodes[0]);
}

}  // namespace
}  // namespace tempra::passes
