// Reductions, and the operators over rows.
#include <cmath>

#include "backends/cases.h"
#include "base/dtype.h"

namespace tempra::test {
namespace {

std::string reduce(const std::string& reduction, const std::string& shape,
                   const std::string& axes) {
  return fmt::format(
      R"(graph(%x: $T[{}]) {{ %y = reduce(%x) reduction="{}" axes=[{}] return %y }})", shape,
      reduction, axes);
}

void add_reductions(Cases& cases) {
  for (std::string r : {"sum", "mean", "product", "max", "min", "argmax", "argmin"}) {
    Case rows = {"reduce_rows_" + r, reduce(r, "5,77", "1")};
    Case columns = {"reduce_columns_" + r, reduce(r, "3,19,45", "1")};
    if (r == "product") rows.ranges = columns.ranges = {{0, {0.8, 1.2}}};
    add(cases, {"float32", "float16", "float64"}, rows);
    add(cases, kUsual, columns);
    add(cases, {"int32", "int64", "uint8"}, {"reduce_rows_" + r, reduce(r, "40,5", "1")});
    if (r.starts_with("arg")) continue;
    add(cases, kSingle,
        {"reduce_nothing_" + r, "symbol s0 0 4 9 " + reduce(r, "3,s0", "1"), {{0}, {1}, {9}}});
  }
  add(cases, {"int32"}, {"reduce_nothing_max", reduce("max", "3,0", "1")});
  for (std::string r : {"max", "min"}) {
    add(cases, {"bool"}, {"reduce_rows_" + r, reduce(r, "40,3", "1")});
    add(cases, kSingle,
        {.name = "reduce_nan_" + r, .text = reduce(r, "4,70", "1"), .edit = [](auto& in) {
           set_double(in[0], 75, NAN);
         }});
  }
  add(cases, {"int32"}, {"reduce_ties_argmax", reduce("argmax", "3,2500", "1")});
  add(cases, kUsual, {"reduce_all", reduce("mean", "37,41,53", "0,1,2"), {}, {{0, {0, 1}}}});
  add(cases, kUsual, {"reduce_apart", reduce("sum", "5,6,7,8", "0,2")});
  add(cases, kSingle, {"reduce_one", reduce("sum", "5,1,7", "1")});
  add(cases, kUsual, {"reduce_average_pool", reduce("mean", "2,96,7,7", "2,3")});
  add(cases, kUsual, {"reduce_average_pool_last", R"(graph(%x: $T[2,14,14,72]) {
    %t = transpose(%x) perm=[0,3,1,2]  %m = reduce(%t) reduction="mean" axes=[2,3]
    %y = reshape(%m) shape=[2,72]  return %y })"});
  add(cases, kUsual,
      {"reduce_between_maps",
       R"(symbol s0 1 2 8  symbol s1 1 16 512
    graph(%x: $T[s0,s1,48], %m: int64[s0,s1,1], %b: $T[48]) {
    %w = cast(%m) dtype="$T"  %p = mul(%x, %w)  %s = reduce(%p) reduction="sum" axes=[1]
    %a = add(%s, %b)  %y = transpose(%a) perm=[2,1,0]  return %y })",
       {{1, 1}, {2, 16}, {3, 301}},
       {{1, {0, 1}}}});
  add(cases, kSingle, {"reduce_after_movement", R"(graph(%t: $T[21,9], %i: int64[5], %x: $T[3,9]) {
    %g = gather(%t, %i) axis=0  %c = concat(%g, %x) axis=0  %f = constant() value=$T[]{0.25}
    %p = pad(%c, %f) before=[0,1] after=[1,0]  %y = reduce(%p) reduction="sum" axes=[0]
    return %y })"});
}

void add_rows(Cases& cases) {
  const std::vector<std::pair<std::string, std::string>> operators = {
      {"softmax", "softmax(%x)"},
      {"layer_norm", "normalize(%x) epsilon=1e-05 center=1"},
      {"rms_norm", "normalize(%x) epsilon=1e-05 center=0"}};
  for (const auto& [name, node] : operators) {
    auto text = [&, &node = node](const std::string& shape) {
      return "graph(%x: $T[" + shape + "]) { %y = " + node + " return %y }";
    };
    add(cases, kFloats, {name + "_odd", text("3,5,77")});
    add(cases, kUsual, {name + "_aligned", text("64,768")});
    add(cases, kUsual, {name + "_long", text("2,20011")});
    add(cases, kUsual,
        {name + "_symbolic",
         "symbol s0 1 4 99 symbol s1 1 64 3000 " + text("s0,s1"),
         {{1, 1}, {99, 3}, {4, 64}, {2, 2999}}});
    add(cases, kSingle,
        {name + "_across",
         "graph(%a: $T[2,19,35]) { %x = transpose(%a) perm=[0,2,1]"
         " %s = " +
             node + " %y = transpose(%s) perm=[0,2,1] return %y }"});
  }
  const std::string softmax = "graph(%x: $T[4,70]) { %y = softmax(%x) return %y }";
  add(cases, kSingle, {"softmax_large", softmax, {}, {{0, {200, 220}}}});
  add(cases, kUsual, {.name = "softmax_hidden", .text = softmax, .edit = [](auto& in) {
                        for (int i = 0; i < 135; ++i) set_double(in[0], i, -INFINITY);
                      }});
  add(cases, kUsual, {"softmax_masked", R"(graph(%x: $T[2,3,9,40], %m: $T[2,1,1,40]) {
    %c = constant() value=$T[]{0.5}  %p = mul(%x, %c)  %s = add(%p, %m)  %y = softmax(%s)
    return %y })"});
  // A one-pass variance loses these rows.
  add(cases, kSingle,
      {"layer_norm_off_center",
       R"(graph(%x: $T[4,256]) {
    %y = normalize(%x) epsilon=1e-05 center=1  return %y })",
       {},
       {{0, {99, 101}}}});
  add(cases, kUsual,
      {"layer_norm_residual",
       R"(symbol s0 1 2 8  symbol s1 1 16 512
    graph(%x: $T[s0,s1,384], %r: $T[s0,s1,384], %g "constant": $T[384], %b "constant": $T[384]) {
    %s = add(%x, %r)  %n = normalize(%s) epsilon=1e-12 center=1  %p = mul(%n, %g)  %y = add(%p, %b)
    return %y })",
       {{1, 1}, {3, 37}}});
  add(cases, kUsual, {"layer_norm_embedding", R"(graph(%t "constant": $T[21,96], %i: int64[2,11],
    %p "constant": $T[11,96], %g "constant": $T[96]) {
    %e = gather(%t, %i) axis=0  %s = add(%e, %p)  %n = normalize(%s) epsilon=1e-05 center=1
    %y = mul(%n, %g)  return %y })"});
  add(cases, kUsual, {"group_norm", R"(graph(%x: $T[2,12,5,7], %g "constant": $T[12,1,1]) {
    %r = reshape(%x) shape=[2,3,140]  %n = normalize(%r) epsilon=1e-05 center=1
    %s = reshape(%n) shape=[2,12,5,7]  %y = mul(%s, %g)  return %y })"});
}

/// A norm over groups of channels, of an image that is stored with its channels last.
std::string group_norm(const std::string& image, const std::string& groups, int channels) {
  return fmt::format(R"(graph(%a: $T[2,{0},{2}], %g "constant": $T[{2},1]) {{
    %x = transpose(%a) perm=[0,2,1]  %r = reshape(%x) shape=[2,{1}]
    %n = normalize(%r) epsilon=1e-05 center=1  %s = reshape(%n) shape=[2,{2},{0}]
    %p = mul(%s, %g)  %y = transpose(%p) perm=[0,2,1]  return %y }})",
                     image, groups, channels);
}

/// Rows that are few and long, which blocks share.
void add_parted(Cases& cases) {
  add(cases, kUsual, {"parted_one_group", group_norm("2501", "1,40016", 16)});
  add(cases, kUsual, {"parted_groups", group_norm("1301", "5,5204", 20)});
  add(cases, kUsual, {"parted_odd_groups", group_norm("701", "11,2103", 33)});
  add(cases, {"float32", "float16", "float64"},
      {"parted_instances", group_norm("2101", "24,2101", 24)});
  add(cases, kSingle,
      {"parted_groups_of_any_size",
       "symbol s0 1 3000 5000 " + group_norm("s0", "4,2*s0", 8),
       {{1}, {63}, {3000}, {4999}}});
  add(cases, kUsual,
      {"parted_groups_without_a_bound",
       "symbol s0 0 3000 2147483647 " + group_norm("s0", "4,2*s0", 8),
       {{0}, {63}, {7001}}});
  add(cases, kSingle,
      {"parted_off_center", group_norm("2501", "1,40016", 16), {}, {{0, {99, 101}}}});
  add(cases, kSingle,
      {.name = "parted_hidden",
       .text = "symbol s0 1 9001 9001 graph(%x: $T[2,s0]) { %y = softmax(%x) return %y }",
       .sizes = {{9001}, {4200}, {300}},
       .edit = [](auto& in) {
         for (int64_t i = 0; i < in[0].size() / 3; ++i) set_double(in[0], i, -INFINITY);
       }});
  add(cases, kUsual, {"parted_softmax_columns", R"(graph(%a: $T[3001,12]) {
    %x = transpose(%a) perm=[1,0]  %s = softmax(%x)  %y = transpose(%s) perm=[1,0]  return %y })"});
  for (std::string r : {"mean", "max", "argmax", "argmin"}) {
    add(cases, kUsual, {"parted_rows_" + r, reduce(r, "3,50257", "1"), {}, {{0, {0, 1}}}});
    add(cases, kSingle, {"parted_columns_" + r, reduce(r, "2,3001,12", "1"), {}, {{0, {0, 1}}}});
  }
  add(cases, kSingle, {"parted_many_terms", reduce("mean", "3000001", "0"), {}, {{0, {1, 1.1}}}});
  add(cases, kSingle,
      {.name = "parted_infinite", .text = reduce("sum", "2,9001", "1"), .edit = [](auto& in) {
         set_double(in[0], 5, INFINITY);
       }});
  add(cases, {"int32"}, {"parted_ties_argmax", reduce("argmax", "2,30001", "1")});
  add(cases, {"int64", "uint8"},
      {"parted_any_length",
       "symbol s0 0 20000 90000 " + reduce("sum", "3,s0", "1"),
       {{0}, {1}, {257}, {20000}, {89999}}});
}

void add_scans(Cases& cases) {
  add(cases, {"float32", "float64", "int32", "int64"},
      {"scan_rows", "graph(%x: $T[3,1500]) { %y = prefix_scan(%x) axis=1 return %y }"});
  add(cases, kUsual,
      {"scan_columns", "graph(%x: $T[2,9,35]) { %y = prefix_scan(%x) axis=1 return %y }"});
  add(cases, {"float32", "int32"},
      {"scan_products",
       R"(graph(%x: $T[3,200]) { %y = prefix_scan(%x) axis=1 reduction="product" return %y })",
       {},
       {{0, {1, 1.1}}}});
  add(cases, {"float32", "int64"},
      {"scan_long_rows",
       "symbol s0 1 40000 100000 graph(%x: $T[2,s0]) { %y = prefix_scan(%x) axis=1 return %y }",
       {{1}, {300}, {70001}}});
  add(cases, {"int64"},
      {"scan_positions",
       R"(symbol s0 1 16 512
    graph(%m: bool[2,s0]) { %c = cast(%m) dtype="$T"  %s = prefix_scan(%c) axis=1  %y = mul(%s, %c)
    return %y })",
       {{1}, {300}}});
}

}  // namespace

void add_fold_cases(Cases& cases) {
  add_reductions(cases);
  add_rows(cases);
  add_parted(cases);
  add_scans(cases);
}

}  // namespace tempra::test
