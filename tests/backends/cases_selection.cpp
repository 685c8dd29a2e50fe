// sort, suppress and resample.
#include <cmath>

#include "backends/cases.h"
#include "base/dtype.h"

namespace tempra::test {
namespace {

void add_sorts(Cases& cases) {
  add(cases, {"float32", "float16", "float64", "int8", "int64", "uint64", "bool"},
      {"sort_rows", "graph(%x: $T[5,150]) { %y = sort(%x) descending=0 count=[150] return %y }"});
  add(cases, kSingle,
      {"sort_any_length",
       R"(symbol s0 1 100 1000000 symbol s1 1 10 1000000
    graph(%x: $T[2,s0]) { %y = sort(%x) descending=1 count=[s1] return %y })",
       {{1, 1},
        {32, 32},
        {33, 33},
        {128, 5},
        {129, 129},
        {2049, 40},
        {20000, 20000},
        {200000, 1000}}});
  for (const char* descending : {"0", "1"}) {
    add(cases, kSingle,
        {fmt::format("sort_special_values_{}", descending),
         fmt::format("graph(%x: $T[70]) {{ %y = sort(%x) descending={} count=[70] return %y }}",
                     descending),
         {},
         {},
         [](const std::vector<Tensor>& inputs) {
           const double values[] = {NAN, 0.0, -INFINITY, -0.0, INFINITY, -NAN};
           for (int64_t i = 0; i < 70; i += 2) set_double(inputs[0], i, values[i / 2 % 6]);
         }});
  }
  add(cases, {"int32"}, {"sort_short_columns", R"(graph(%x: $T[7,900]) {
    %t = transpose(%x) perm=[1,0]  %s = sort(%t) descending=1 count=[3]
    %b = transpose(%s) perm=[1,0]  %y = cast(%b) dtype="$T"  return %y })"});
}

/// Moves each box's high corner to a little past its low one. Coordinates are whole, so that
/// areas are exact in every type.
void make_boxes(const std::vector<Tensor>& inputs) {
  for (int64_t i = 0; i < inputs[0].size(); ++i) {
    double value = std::floor(get_double(inputs[0], i));
    set_double(inputs[0], i,
               i % 4 < 2 ? value : get_double(inputs[0], i - 2) + std::fmod(value, 16));
  }
}

void add_suppressions(Cases& cases) {
  const std::string text = R"(symbol s0 0 100 5000 symbol s1 1 10 5000
    graph(%b: $T[3,s0,4], %n: int64[3], %t: $T[]) { %y = suppress(%b, %n, %t) count=[s1] return %y })";
  add(cases, {"float32", "float16", "float64"},
      {"suppress_boxes",
       text,
       {{0, 2}, {1, 1}, {128, 128}, {129, 7}, {700, 150}, {700, 700}},
       {{0, {0, 64}}, {1, {0, 900}}, {2, {0.2, 0.3}}},
       make_boxes});
  // Each box overlaps the next alone, so every choice hangs on all before it.
  add(cases, kSingle,
      {"suppress_chain",
       text,
       {{1000, 1000}},
       {{1, {999, 1000}}, {2, {0.2, 0.3}}},
       [](const std::vector<Tensor>& inputs) {
         for (int64_t i = 0; i < inputs[0].size(); ++i) {
           const int64_t box[] = {0, i / 4, 1, i / 4 + 2};
           set_double(inputs[0], i, static_cast<double>(box[i % 4]));
         }
       }});
}

void add_resamples(Cases& cases) {
  auto text = [](std::string_view reduction) {
    return fmt::format(R"(symbol s0 1 3 50 symbol s1 0 4 50
    graph(%x: $T[39,60], %d: int64[s0,2,s1], %a: int64[s0,5,3], %v: $T[s0,2,s1], %w: $T[s0,5,3]) {{
      %t = transpose(%x) perm=[1,0]  %r = resample(%t, %d, %a, %v, %w) reduction="{}"
      %y = transpose(%r) perm=[0,3,1,2]  return %y }})",
                       reduction);
  };
  std::map<int, Range> taps = {{1, {-5, 40}}, {2, {-3, 19}}};
  add(cases, kFloats, {"resample_sum", text("sum"), {{1, 1}, {2, 0}, {9, 6}}, taps});
  add(cases, kUsual, {"resample_max", text("max"), {{9, 6}}, taps});
  add(cases, kSingle,
      {"resample_in_place",
       R"(
    graph(%t: $T[60,64], %d: int64[7,1,2], %v: $T[7,1,2]) {
      %y = resample(%t, %d, %d, %v, %v) reduction="sum"  return %y })",
       {},
       {{1, {0, 29}}}});
  add(cases, kSingle,
      {.name = "resample_past_the_table",
       .text = text("sum"),
       .ranges = {{1, {41, 59}}, {2, {19, 19}}},
       .faults = true});
}

}  // namespace

void add_selection_cases(Cases& cases) {
  add_sorts(cases);
  add_suppressions(cases);
  add_resamples(cases);
}

}  // namespace tempra::test
