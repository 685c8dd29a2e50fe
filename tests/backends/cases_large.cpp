// Sizes at which a GPU's blocks each take several tiles, or share one.
#include <tuple>

#include "backends/cases.h"

namespace tempra::test {

void add_large_cases(Cases& cases) {
  for (auto [m, k, n] :
       {std::tuple(9001, 264, 520), std::tuple(4100, 768, 768), std::tuple(40000, 64, 96),
        std::tuple(6300, 512, 768), std::tuple(1570, 2048, 512), std::tuple(130, 3072, 392),
        std::tuple(49, 4608, 256), std::tuple(1500, 512, 1536)}) {
    add(cases, kUsual,
        {fmt::format("large_matmul_{}x{}x{}", m, k, n), fmt::format(R"(
      graph(%a: $T[{0},{1}], %w "constant": $T[{1},{2}], %b "constant": $T[{2}], %r: $T[{0},{2}]) {{
      %p = matmul(%a, %w)  %s = add(%p, %b)  %t = add(%s, %r)  %y = gelu(%t)  return %y }})",
                                                                    m, k, n)});
  }
  for (auto [batch, size, from, to, stride] :
       {std::tuple(13, 57, 64, 72, 1), std::tuple(21, 55, 72, 256, 2),
        std::tuple(1, 7, 512, 128, 1)}) {
    add(cases, kUsual,
        {fmt::format("large_conv_{}x{}x{}", batch, size, from),
         fmt::format(R"(
      graph(%x: $T[{0},{1},{1},{2}], %w "constant": $T[{3},{2},3,3]) {{ %t = transpose(%x) perm=[0,3,1,2]
      %c = conv(%t, %w) strides=[{4},{4}] dilations=[1,1] before=[1,1] after=[1,1] groups=1
      %r = relu(%c)  %y = transpose(%r) perm=[0,2,3,1]  return %y }})",
                     batch, size, from, to, stride)});
  }
  for (auto [batch, width, groups, stride] : {std::tuple(23, 4, 32, 1), std::tuple(1, 16, 9, 2),
                                              std::tuple(2, 8, 3, 1), std::tuple(1, 64, 3, 1)}) {
    add(cases, kUsual,
        {fmt::format("large_grouped_conv_{}x{}", groups, width),
         fmt::format(R"(graph(%x: $T[{0},29,27,{1}], %w "constant": $T[{1},{2},3,3]) {{
      %t = transpose(%x) perm=[0,3,1,2]
      %c = conv(%t, %w) strides=[{4},{4}] dilations=[1,1] before=[1,1] after=[1,1] groups={3}
      %r = relu(%c)  %y = transpose(%r) perm=[0,2,3,1]  return %y }})",
                     batch, width * groups, width, groups, stride)});
  }
  for (auto [size, taps, stride] :
       {std::tuple(14, 5, 1), std::tuple(29, 3, 1), std::tuple(57, 5, 2)}) {
    add(cases, kUsual,
        {fmt::format("large_depthwise_{}x{}", size, taps),
         fmt::format(R"(
      graph(%x: $T[24,{0},{0},136], %w "constant": $T[136,1,{1},{1}], %b "constant": $T[136,1,1]) {{
      %t = transpose(%x) perm=[0,3,1,2]
      %c = conv(%t, %w) strides=[{2},{2}] dilations=[1,1] before=[{3},{3}] after=[{3},{3}] groups=136
      %s = add(%c, %b)  %y = transpose(%s) perm=[0,2,3,1]  return %y }})",
                     size, taps, stride, taps / 2)});
  }
  // Two layers joined, which a back end may decline.
  add(cases, {"float16"},
      {.name = "large_conv_after_cast",
       .text = R"(
    graph(%x: float32[3,3,97,96], %w "constant": $T[64,3,7,7]) { %h = cast(%x) dtype="$T"
    %c = conv(%h, %w) strides=[2,2] dilations=[1,1] before=[3,3] after=[3,3] groups=1
    %y = transpose(%c) perm=[0,2,3,1]  return %y })",
       .optional = true});
  for (auto [batch, length, depth] : {std::tuple(24, 197, 64), std::tuple(1, 1100, 64),
                                      std::tuple(40, 128, 32), std::tuple(6, 300, 128)}) {
    add(cases, {"float16"},
        {fmt::format("large_attention_{}x{}x{}", batch, length, depth),
         fmt::format(R"(
      graph(%q: $T[{0},8,{1},{2}], %k: $T[{0},8,{1},{2}], %v: $T[{0},8,{1},{2}]) {{
      %y = attention(%q, %k, %v) scale=0.4 causal=0 guard=0  return %y }})",
                     batch, length, depth),
         {},
         {},
         {},
         true});
  }
}

}  // namespace tempra::test
