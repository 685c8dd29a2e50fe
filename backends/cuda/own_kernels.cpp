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

std::string wgmma_source(const std::string& name, int columns) {
  std::vector<int> sums(columns / 2);
  std::iota(sums.begin(), sums.end(), 0);
  return fmt::format(
      "FUNCTION void {0}(float (&sums)[{1}], u64 left, u64 right, bool accumulate) {{\n"
      R"(asm volatile("{{ .reg .pred p; setp.ne.b32 p, %{2}, 0; wgmma.mma_async.sync.aligned.m64n{3}k16.f32." )"
      R"(ELEMENT_NAME "." ELEMENT_NAME " {{{4}}}, %{1}, %{5}, p, 1, 1, 0, 0; }}")"
      "\n: {6}\n"
      R"(: "l"(left), "l"(right), "r"((int)accumulate));)"
      "\n}}\n",
      name, sums.size(), sums.size() + 2, columns,
      join(sums, ", ", [](int i) { return fmt::format("%{}", i); }), sums.size() + 1,
      join(sums, ", ", [](int i) { return fmt::format(R"("+f"(sums[{}]))", i); }));
}

}  // namespace tempra::cuda
