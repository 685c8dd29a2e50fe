// The most float32 arithmetic that a core can do: independent sums in the widest registers.
#include <stdint.h>

#if defined(__AVX512F__)
enum { kLanes = 16, kSums = 12 };
#elif defined(__AVX__)
enum { kLanes = 8, kSums = 12 };
#else
enum { kLanes = 4, kSums = 14 };
#endif

typedef float Vector __attribute__((vector_size(kLanes * sizeof(float))));

static volatile float half = 0.5f;

/// Gives the operations that it did.
int64_t multiply_and_add(int64_t passes) {
  Vector factor = (Vector){0} + half;
  Vector sums[kSums];
#pragma GCC unroll 16
  for (int i = 0; i < kSums; ++i) sums[i] = factor + half;
  for (int64_t pass = 0; pass < passes; ++pass) {
#pragma GCC unroll 16
    for (int i = 0; i < kSums; ++i) sums[i] = sums[i] * factor + factor;
  }
  Vector total = {0};
#pragma GCC unroll 16
  for (int i = 0; i < kSums; ++i) total += sums[i];
  return total[0] > 0 ? passes * kSums * kLanes * 2 : 0;
}
