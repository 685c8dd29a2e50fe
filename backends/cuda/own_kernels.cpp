#include "cuda/own_kernels.h"

#include <numeric>

#include "base/error.h"

namespace tempra::cuda {

std::string tensor_core_source(DType dtype) {
  return std::string(dtype == DType::float16 ? "#define ELEMENT f16\n" : "#define ELEMENT bf16\n") +
#include "tensor_core.cuh.inc"
      ;
}

std::string hopper_source() {
  return
#include "hopper.cuh.inc"
      ;
}

std::string wgmma_source(const std::string& name, int columns, bool left_in_registers) {
  std::vector<int> sums(columns / 2);
  std::iota(sums.begin(), sums.end(), 0);
  size_t next = sums.size();  // The operands after the sums: right, accumulate, left.
  std::string left = left_in_registers ? fmt::format("{{%{}, %{}, %{}, %{}}}", next + 2, next + 3,
                                                     next + 4, next + 5)
                                       : fmt::format("%{}", next + 2);
  std::string instruction = fmt::format(
      R"("{{ .reg .pred p; setp.ne.b32 p, %{}, 0; wgmma.mma_async.sync.aligned.m64n{}k16.f32." )"
      R"(ELEMENT_NAME "." ELEMENT_NAME " {{{}}}, {}, %{}, p, 1, 1, {}; }}")",
      next + 1, columns, join(sums, ", ", [](int i) { return fmt::format("%{}", i); }), left, next,
      left_in_registers ? "1" : "0, 0");
  return fmt::format(
      "FUNCTION void {}(float (&sums)[{}], {}, u64 right, bool accumulate) {{\n"
      "asm volatile({}\n: {}\n: \"l\"(right), \"r\"((int)accumulate), {});\n}}\n",
      name, sums.size(), left_in_registers ? "const u32 (&left)[4]" : "u64 left", instruction,
      join(sums, ", ", [](int i) { return fmt::format(R"("+f"(sums[{}]))", i); }),
      left_in_registers ? R"("r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]))"
                        : R"("l"(left))");
}

}  // namespace tempra::cuda
