// Blocks of elements of any dtype: moving them, and the scalar functions on them.
//
// Work is done in a dtype's wide form: float for float32, the half types and bool (0 or 1), double
// for float64, and 64 bits for every integer and for the byte of a storage type.
#pragma once

#include <cstdint>
#include <limits>

#include "base/dtype.h"
#include "simd.h"

namespace tempra::cpu {

/// float32, float64, int64 or uint64.
DType wide(DType dtype);

/// Calls `use` with a zero of the wide form.
template <typename Use>
auto with_wide(DType dtype, Use use) {
  switch (wide(dtype)) {
    case DType::float32: return use(float{});
    case DType::float64: return use(double{});
    case DType::int64: return use(int64_t{});
    default: return use(uint64_t{});
  }
}

inline void* advance(void* data, int64_t elements, int64_t element_size) {
  return static_cast<char*>(data) + elements * element_size;
}

/// From `dtype` in memory to its wide form, whose column step is 1.
void load(DType dtype, Strided from, Strided to, int64_t rows, int64_t columns);
/// From the wide form to `dtype` in memory.
void store(DType dtype, Strided from, Strided to, int64_t rows, int64_t columns);
/// The same for bytes that are held as floats.
void load_bytes(const ByteFloats& format, Strided from, Strided to, int64_t rows, int64_t columns);
void store_bytes(const ByteFloats& format, Strided from, Strided to, int64_t rows, int64_t columns);

/// Loads the elements at `offsets` of `base`, and 0 for this offset.
constexpr int64_t kNowhere = std::numeric_limits<int64_t>::min();
void gather(DType dtype, const void* base, const int64_t* offsets, void* to, int64_t count);

/// `fn` on the wide forms of these dtypes; not wrap_index. An integer result is not yet wrapped.
MapFunction find_function(ir::Opcode fn, DType operand, DType result);
/// What wraps a wide integer to `dtype`, or null where there is nothing to do.
MapFunction find_wrap(DType dtype);

}  // namespace tempra::cpu
