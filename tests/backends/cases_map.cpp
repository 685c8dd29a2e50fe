// Every opcode, on the dtypes that it takes.
#include <cmath>

#include "backends/cases.h"
#include "base/dtype.h"

namespace tempra::test {
namespace {

std::string unary(const std::string& fn) {
  return "graph(%x: $T[3,67]) { %y = " + fn + "(%x) return %y }";
}

std::string binary(const std::string& fn) {
  return "graph(%a: $T[3,67], %b: $T[3,67]) { %y = " + fn + "(%a, %b) return %y }";
}

void put(const Tensor& tensor, const std::vector<double>& values) {
  for (size_t i = 0; i < values.size(); ++i) set_double(tensor, static_cast<int>(i), values[i]);
}

void add_real_functions(Cases& cases) {
  const std::vector<std::pair<std::string, Range>> functions = {
      {"neg", {-4, 4}},      {"abs", {-4, 4}},       {"sign", {-4, 4}},     {"relu", {-4, 4}},
      {"floor", {-4, 4}},    {"ceil", {-4, 4}},      {"round", {-4, 4}},    {"sqrt", {0, 9}},
      {"exp", {-4, 4}},      {"log", {0.01, 9}},     {"sin", {-9, 9}},      {"cos", {-9, 9}},
      {"tan", {-1.4, 1.4}},  {"asin", {-1, 1}},      {"acos", {-1, 1}},     {"atan", {-9, 9}},
      {"sinh", {-4, 4}},     {"cosh", {-4, 4}},      {"tanh", {-5, 5}},     {"asinh", {-9, 9}},
      {"acosh", {1, 9}},     {"atanh", {-0.9, 0.9}}, {"erf", {-4, 4}},      {"sigmoid", {-9, 9}},
      {"softplus", {-9, 9}}, {"gelu", {-5, 5}},      {"gelu_tanh", {-5, 5}}};
  for (const auto& [fn, range] : functions) {
    add(cases, {"float32", "float64"}, {"map_" + fn, unary(fn), {}, {{0, range}}});
  }
  for (std::string fn : {"exp", "gelu", "relu"}) {
    add(cases, {"float16", "bfloat16"}, {"map_" + fn, unary(fn)});
  }
  for (std::string fn : {"exp", "tanh", "erf", "sigmoid", "relu", "is_nan", "floor", "abs"}) {
    add(cases, kSingle, {.name = "map_extremes_" + fn, .text = unary(fn), .edit = [](auto& in) {
                           put(in[0], {NAN, INFINITY, -INFINITY, 0, -0.0, -200, 1e-30});
                         }});
  }
  for (std::string fn : {"exp", "tanh", "erf", "sigmoid", "softplus", "gelu", "gelu_tanh"}) {
    add(cases, kSingle, {.name = "map_far_" + fn, .text = unary(fn), .edit = [](auto& in) {
                           put(in[0], {NAN, 200, -200, -90});
                         }});
  }
  add(cases, kUsual, {.name = "map_round_ties", .text = unary("round"), .edit = [](auto& in) {
                        put(in[0], {0.5, 1.5, 2.5, -0.5, -1.5, -2.5});
                      }});
  add(cases, {"float16", "float64"},
      {.name = "map_is_nan", .text = unary("is_nan"), .edit = [](auto& in) {
         put(in[0], {NAN, INFINITY});
       }});
}

void add_binary_functions(Cases& cases) {
  const DTypes numbers = {"float32", "float16", "float64", "int32", "int64", "int8", "uint8"};
  for (std::string fn : {"add", "sub", "mul"}) add(cases, numbers, {"map_" + fn, binary(fn)});
  for (std::string fn : {"div", "mod", "fmod"}) {
    add(cases, {"float32", "float64"}, {"map_" + fn, binary(fn), {}, {{0, {-9, 9}}, {1, {1, 3}}}});
    add(cases, kSingle, {"map_negative_" + fn, binary(fn), {}, {{0, {-9, 9}}, {1, {-3, -1}}}});
    add(cases, {"int32", "int64", "int8", "uint16", "uint64"},
        {.name = "map_" + fn, .text = binary(fn), .edit = [](auto& in) { put(in[1], {0}); }});
  }
  add(cases, kFloats, {"map_pow", binary("pow"), {}, {{0, {0.1, 3}}, {1, {-2, 2}}}});
  add(cases, kSingle, {"map_pow_of_negatives", R"(graph(%x: $T[70]) {
    %e = constant() value=$T[]{3}  %y = pow(%x, %e)  return %y })"});
  for (std::string fn : {"min", "max", "equal", "less", "less_equal"}) {
    add(cases, {"float32", "float16", "float64"},
        {.name = "map_" + fn, .text = binary(fn), .edit = [](auto& in) {
           put(in[0], {NAN, 1, 0.5, NAN});
           put(in[1], {1, NAN, 0.5, NAN});
         }});
    add(cases, {"int32", "int64", "bool"}, {"map_" + fn, binary(fn)});
    add(cases, {"uint64"}, {"map_" + fn, binary(fn), {}, {{0, {0, 1.8e19}}, {1, {0, 1.8e19}}}});
  }
}

void add_integer_functions(Cases& cases) {
  for (std::string fn : {"neg", "abs", "sign", "relu", "bit_not"}) {
    add(cases, {"int32", "int64", "uint8"}, {"map_" + fn, unary(fn)});
  }
  add(cases, {"bool"}, {"map_bit_not", unary("bit_not")});
  for (std::string fn : {"bit_and", "bit_or", "bit_xor"}) {
    add(cases, {"bool", "int16", "uint64"}, {"map_" + fn, binary(fn)});
  }
  for (std::string fn : {"shift_left", "shift_right"}) {
    add(cases, {"uint8", "uint32", "uint64"},
        {"map_" + fn, binary(fn), {}, {{0, {0, 255}}, {1, {0, 70}}}});
  }
  add(cases, {"int8", "uint8"}, {"map_wraps_between_nodes", R"(graph(%a: $T[99], %b: $T[99]) {
    %p = mul(%a, %b)  %y = cast(%p) dtype="int32"  return %y })"});
  const std::string wrap = R"(graph(%i: $T[99]) {
    %n = constant() value=$T[]{21}  %y = wrap_index(%i, %n)  return %y })";
  add(cases, {"int64"}, {"map_wrap_index", wrap});
  add(cases, {"int64"},
      {.name = "map_wrap_index_bad", .text = wrap, .ranges = {{0, {-30, 30}}}, .faults = true});
}

void add_casts(Cases& cases) {
  DTypes all = kFloats;
  all.insert(all.end(), kIntegers.begin(), kIntegers.end());
  all.emplace_back("bool");
  add(cases, all,
      {"cast_to",
       R"(graph(%x: float32[131]) { %y = cast(%x) dtype="$T" return %y })",
       {},
       {{0, {0, 100}}},
       [](auto& in) {
         put(in[0], {0, 0.5});
       }});
  add(cases, all,
      {"cast_from", R"(graph(%x: $T[131]) { %y = cast(%x) dtype="float32" return %y })"});
  add(cases, {"int32", "uint8", "bool", "float16"},
      {"cast_int64_to",
       R"(graph(%x: int64[131]) { %y = cast(%x) dtype="$T" return %y })",
       {},
       {{0, {-300, 300}}}});
  add(cases, {"int8", "int64"},
      {"cast_truncates",
       R"(graph(%x: float32[131]) { %y = cast(%x) dtype="$T" return %y })",
       {},
       {{0, {-9, 9}}}});
  add(cases, {"float16", "bfloat16"}, {"cast_rounds", R"(graph(%x: float32[131]) {
    %h = cast(%x) dtype="$T"  %w = cast(%h) dtype="float32"  %y = equal(%w, %x)  return %y })"});
}

void add_encodings(Cases& cases) {
  add(cases,
      {"float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu",
       "float4_e2m1fn"},
      {"cast_through",
       R"(graph(%x: float32[131]) {
    %q = cast(%x) dtype="$T"  %y = cast(%q) dtype="float32"  return %y })",
       {},
       {{0, {-7, 7}}},
       [](auto& in) {
         put(in[0], {0, 1e-3, -1e-5, 1.25, 464, 1e9, -INFINITY, NAN});
       }});
  add(cases, {"int4", "uint2"}, {"cast_through", R"(graph(%x: int32[131]) {
    %q = cast(%x) dtype="$T"  %y = cast(%q) dtype="int32"  return %y })"});
  for (auto [real, bits] :
       {std::pair{"float16", "int16"}, {"float32", "uint32"}, {"float64", "int64"}}) {
    add(cases, {real},
        {"bitcast", fmt::format(R"(graph(%x: $T[131]) {{
    %b = bitcast(%x) dtype="{0}"  %one = constant() value={0}[]{{1}}  %o = bit_xor(%b, %one)
    %y = bitcast(%o) dtype="$T"  return %y }})",
                                bits)});
  }
}

void add_chains(Cases& cases) {
  add(cases, {"float32", "float16", "float64", "int64", "uint8", "bool"},
      {"map_select", R"(graph(%c: bool[5,1], %a: $T[5,37], %b: $T[37]) {
    %y = select(%c, %a, %b)  return %y })"});
  add(cases, kUsual, {"map_scalars", "graph(%a: $T[], %b: $T[]) { %y = add(%a, %b) return %y }"});
  add(cases, kUsual, {"map_broadcast", R"(graph(%a: $T[3,1,5,1], %b: $T[7,1,9], %c: $T[]) {
    %s = add(%a, %b)  %y = mul(%s, %c)  return %y })"});
  add(cases, kUsual,
      {"map_hard_swish",
       R"(graph(%x: $T[2,64,40,40], %b "constant": $T[64,1,1]) {
    %three = constant() value=$T[]{3}  %zero = constant() value=$T[]{0}
    %six = constant() value=$T[]{6}  %t = add(%x, %b)  %s = add(%t, %three)  %l = max(%s, %zero)
    %h = min(%l, %six)  %p = mul(%t, %h)  %y = div(%p, %six)  return %y })",
       {},
       {{0, {-5, 5}}}});
  add(cases, kUsual, {"map_short_rows", R"(graph(%x: $T[4099,3], %b: $T[3], %c: $T[4099,1]) {
    %s = mul(%x, %b)  %y = sub(%s, %c)  return %y })"});
  add(cases, kUsual,
      {"map_symbolic",
       R"(symbol s0 1 4 64  symbol s1 1 16 512
    graph(%a: $T[s0,s1,24], %b: $T[s1,1], %c: $T[24]) {
    %s = add(%a, %b)  %y = mul(%s, %c)  return %y })",
       {{1, 1}, {4, 16}, {3, 511}}});
  add(cases, kUsual,
      {"map_padding_mask",
       R"(symbol s0 1 4 64  symbol s1 1 16 512
    graph(%m: int64[s0,s1]) {
    %r = reshape(%m) shape=[s0,1,1,s1]  %b = cast(%r) dtype="bool"
    %e = broadcast(%b) shape=[s0,1,s1,s1]  %zero = constant() value=$T[]{0}
    %low = constant() value=$T[]{-inf}  %y = select(%e, %zero, %low)  return %y })",
       {{1, 1}, {3, 19}},
       {{0, {0, 1}}}});
  add(cases, {"int64"},
      {"map_iota_and_dims",
       R"(symbol s0 1 4 64
    graph(%x: $T[s0,3]) {
    %i = iota() shape=[s0,3] axis=0  %d = dims() values=[s0,2*s0,7] shape=[3]
    %p = mul(%i, %d)  %y = add(%p, %x)  return %y })",
       {{1}, {9}}});
  add(cases, kUsual, {"map_no_inputs", R"(graph() {
    %c = constant() value=$T[]{2.5}  %y = broadcast(%c) shape=[5,33]  return %y })"});
}

}  // namespace

void add_map_cases(Cases& cases) {
  add_real_functions(cases);
  add_binary_functions(cases);
  add_integer_functions(cases);
  add_casts(cases);
  add_encodings(cases);
  add_chains(cases);
}

}  // namespace tempra::test
