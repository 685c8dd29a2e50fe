// Views, pad, concat, gather and scatter.
#include "backends/cases.h"
#include "base/dtype.h"

namespace tempra::test {
namespace {

const DTypes kWidths = {"float32", "float16", "int64", "bool"};

void add_views(Cases& cases) {
  add(cases, kWidths,
      {"view_copy", "graph(%x: $T[6,35]) { %y = reshape(%x) shape=[210] return %y }"});
  add(cases, kWidths, {"view_transpose", R"(graph(%x: $T[67,131]) {
    %y = transpose(%x) perm=[1,0]  return %y })"});
  add(cases, kUsual, {"view_to_channels_last", R"(graph(%x: $T[2,64,16,24]) {
    %y = transpose(%x) perm=[0,2,3,1]  return %y })"});
  add(cases, kUsual, {"view_image_to_channels_last", R"(graph(%x: float32[2,3,31,45]) {
    %c = cast(%x) dtype="$T"  %y = transpose(%c) perm=[0,2,3,1]  return %y })"});
  add(cases, kUsual,
      {"view_split_heads",
       R"(symbol s0 1 2 8  symbol s1 1 16 128
    graph(%x: $T[s0,s1,96]) {
    %r = reshape(%x) shape=[s0,s1,3,32]  %y = transpose(%r) perm=[0,2,1,3]  return %y })",
       {{1, 1}, {2, 16}, {3, 37}}});
  add(cases, kSingle, {"view_odd_reshape", R"(graph(%x: $T[6,35], %b: $T[15]) {
    %t = transpose(%x) perm=[1,0]  %r = reshape(%t) shape=[14,15]  %y = add(%r, %b)  return %y })"});
  add(cases, kSingle,
      {"view_symbolic_reshape",
       R"(symbol s0 1 2 8  symbol s1 1 16 128
    graph(%x: $T[s0,s1]) {
    %t = transpose(%x) perm=[1,0]  %y = reshape(%t) shape=[s0,s1]  return %y })",
       {{1, 1}, {4, 6}}});
  add(cases, kWidths, {"view_slice", R"(graph(%x: $T[9,20,31]) {
    %y = slice(%x) starts=[1,19,3] steps=[3,-2,1] shape=[3,10,25]  return %y })"});
  add(cases, kUsual,
      {"view_reverse",
       R"(symbol s0 1 8 999
    graph(%x: $T[2,s0]) { %y = slice(%x) starts=[0,s0 - 1] steps=[1,-1] shape=[2,s0] return %y })",
       {{1}, {333}}});
  add(cases, kSingle,
      {"view_broadcast_maybe",
       R"(symbol s0 1 1 9  symbol s1 1 9 9
    graph(%x: $T[s0,5]) { %y = broadcast(%x) shape=[2,s1,5]  return %y })",
       {{1, 9}, {7, 7}}});
}

void add_pads_and_concats(Cases& cases) {
  add(cases, kWidths, {"pad", R"(graph(%x: $T[2,5,9], %f: $T[]) {
    %y = pad(%x, %f) before=[0,2,1] after=[1,0,30]  return %y })"});
  add(cases, kUsual,
      {"pad_between_maps",
       R"(symbol s0 0 4 99
    graph(%x: $T[s0,16]) { %f = constant() value=$T[]{0.5}  %e = exp(%x)
    %p = pad(%e, %f) before=[2,8] after=[1,8]  %y = neg(%p)  return %y })",
       {{0}, {4}, {51}}});
  add(cases, {"float32", "float16", "int8"},
      {"concat_padded_and_reversed",
       R"(symbol s0 0 9 40  symbol s1 0 9 40
    graph(%a: $T[3,s0,21], %b: $T[3,s1,21], %c: $T[3,2,21], %f: $T[]) {
    %n = neg(%b)  %j = concat(%a, %n, %c) axis=1  %p = pad(%j, %f) before=[1,2,0] after=[0,1,3]
    %y = slice(%p) starts=[3,0,23] steps=[-1,1,-2] shape=[4,s0 + s1 + 5,12]  return %y })",
       {{40, 31}, {0, 40}, {37, 0}, {1, 1}}});
  add(cases, kWidths, {"concat_last", R"(graph(%a: $T[4,3], %b: $T[4,70], %c: $T[4,1]) {
    %y = concat(%a, %b, %c) axis=1  return %y })"});
  add(cases, kWidths,
      {"concat_whole_vectors",
       R"(symbol s0 0 2 9
    graph(%a: $T[5,16], %b: $T[5,8*s0], %c: $T[5,8], %d: $T[5,24]) {
    %y = concat(%a, %b, %c, %d) axis=1  return %y })",
       {{0}, {2}, {9}}});
  add(cases, kUsual, {"concat_split_vectors", R"(graph(%a: $T[5,16], %b: $T[5,3], %c: $T[5,13],
    %d: $T[5,8]) { %e = exp(%a)  %j = concat(%e, %b, %c, %d, %a) axis=1  %y = relu(%j)
    return %y })"});
  add(cases, kUsual, {"concat_token", R"(graph(%t "constant": $T[1,1,64], %x: $T[2,64,49],
    %p "constant": $T[1,50,64]) { %b = broadcast(%t) shape=[2,1,64]
    %s = transpose(%x) perm=[0,2,1]  %c = concat(%b, %s) axis=1  %y = add(%c, %p)  return %y })"});
  add(cases, kUsual,
      {"concat_symbolic",
       R"(symbol s0 0 4 99  symbol s1 1 1 9
    graph(%a: $T[2,s0,8], %b: $T[2,s1,8]) { %y = concat(%a, %b) axis=1  return %y })",
       {{0, 1}, {4, 1}, {33, 9}}});
  add(cases, kUsual, {"concat_rotate_half", R"(graph(%x: $T[3,7,32]) {
    %a = slice(%x) starts=[0,0,0] steps=[1,1,1] shape=[3,7,16]
    %b = slice(%x) starts=[0,0,16] steps=[1,1,1] shape=[3,7,16]
    %n = neg(%b)  %c = concat(%n, %a) axis=2  %y = mul(%c, %x)  return %y })"});
}

void add_gathers(Cases& cases) {
  const std::string rows = R"(graph(%t "constant": $T[21,40], %i: int64[3,7]) {
    %y = gather(%t, %i) axis=0  return %y })";
  add(cases, kWidths, {"gather_rows", rows});
  for (int64_t bad : {21L, -22L, 1L << 40}) {
    add(cases, kSingle,
        {.name = fmt::format("gather_bad_{}", std::abs(bad)),
         .text = rows,
         .edit = [=](auto& in) { set_integer(in[1], 11, bad); },
         .faults = true});
  }
  add(cases, kSingle,
      {.name = "gather_from_nothing",
       .text = R"(symbol s0 0 4 9
    graph(%t: $T[s0,4], %i: int64[3]) { %y = gather(%t, %i) axis=0  return %y })",
       .sizes = {{0}},
       .faults = true});
  add(cases, kUsual, {"gather_columns", R"(graph(%t: $T[5,21], %i: int32[77]) {
    %e = exp(%t)  %y = gather(%e, %i) axis=1  return %y })"});
  add(cases, kSingle, {"gather_one", R"(graph(%t: $T[4,21,9], %i: int64[]) {
    %y = gather(%t, %i) axis=1  return %y })"});
  add(cases, kSingle, {"gather_twice", R"(graph(%t: $T[21,9], %m: int64[21], %i: int64[50]) {
    %j = gather(%m, %i) axis=0  %y = gather(%t, %j) axis=0  return %y })"});
  add(cases, kSingle, {"gather_in_concat", R"(graph(%t: $T[21,9], %i: int64[5], %x: $T[30,9]) {
    %g = gather(%t, %i) axis=0  %y = concat(%x, %g) axis=0  return %y })"});
}

void add_scatters(Cases& cases) {
  auto scatter = [](const std::string& reduction) {
    return R"(symbol s0 0 9 21
      graph(%x: $T[21,13], %i: int64[s0], %u: $T[s0,13]) {
      %y = scatter(%x, %i, %u) reduction=")" +
           reduction + "\" return %y }";
  };
  auto distinct = [](const std::vector<Tensor>& in) {
    for (int64_t i = 0; i < in[1].size(); ++i) set_integer(in[1], i, i * 5 % 21 - i % 2 * 21);
  };
  add(cases, kWidths, {"scatter_none", scatter("none"), {{0}, {9}, {21}}, {}, distinct});
  add(cases, kUsual,
      {"scatter_into_cache",
       R"(graph(%x: $T[3,7,16], %i: int64[3], %u: $T[3,48]) {
    %r = reshape(%x) shape=[21,16]  %v = slice(%u) starts=[0,16] steps=[1,1] shape=[3,16]
    %y = scatter(%r, %i, %v) reduction="none" return %y })",
       {},
       {},
       distinct});
  for (std::string reduction : {"sum", "product", "max", "min"}) {
    add(cases, {"float32", "float16", "int64", "uint8"},
        {"scatter_" + reduction, scatter(reduction), {{21}}});
  }
  add(cases, kSingle,
      {.name = "scatter_bad",
       .text = scatter("sum"),
       .edit = [](auto& in) { set_integer(in[1], 3, 21); },
       .faults = true});
  add(cases, kUsual,
      {.name = "scatter_between_views",
       .text = R"(graph(%x: $T[3,21,4], %i: int32[6], %u: $T[]) {
    %t = transpose(%x) perm=[1,0,2]  %b = broadcast(%u) shape=[6,3,4]
    %s = scatter(%t, %i, %b) reduction="sum"  %r = relu(%s)  %y = transpose(%r) perm=[1,0,2]
    return %y })",
       .optional = true});
}

}  // namespace

void add_movement_cases(Cases& cases) {
  add_views(cases);
  add_pads_and_concats(cases);
  add_gathers(cases);
  add_scatters(cases);
}

}  // namespace tempra::test
