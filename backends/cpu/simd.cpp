#include "simd.h"

#include "base/error.h"

namespace tempra::cpu {
namespace {

Simd choose(std::string_view limit) {
  if (!limit.empty() && limit != "avx512" && limit != "avx2" && limit != "baseline") {
    fail(ErrorCode::invalid_argument, "expected avx512, avx2 or baseline, found {}", quote(limit));
  }
#ifdef __x86_64__
  bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
              __builtin_cpu_supports("bmi2");
  bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
                __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw");
  if (avx512 && (limit.empty() || limit == "avx512")) return kernels_avx512();
  if (avx2 && limit != "baseline") return kernels_avx2();
  if (!__builtin_cpu_supports("ssse3")) {
    fail(ErrorCode::device, "the CPU back end needs SSSE3, which this processor lacks");
  }
#endif
  return kernels_baseline();
}

}  // namespace

const Simd& simd(std::string_view limit) {
  static const Simd chosen = choose(limit);
  return chosen;
}

}  // namespace tempra::cpu
