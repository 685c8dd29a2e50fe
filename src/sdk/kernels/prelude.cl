// The OpenCL dialect of generated kernels.

#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#else
#define NO_FLOAT64
#endif

typedef char i8;
typedef short i16;
typedef int i32;
typedef long i64;
typedef uchar u8;
typedef ushort u16;
typedef uint u32;
typedef ulong u64;

#define KERNEL(threads) __kernel __attribute__((reqd_work_group_size(threads, 1, 1))) void
#define FUNCTION static inline
#define GLOBAL __global
#define SHARED __local
#define UNROLL
#define THREAD_ID get_local_id(0)
#define BLOCK_ID get_group_id(0)
#define BARRIER() barrier(CLK_LOCAL_MEM_FENCE)
#define GLOBAL_BARRIER() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#define FLOAT_BITS(bits) as_float(bits)
#define DOUBLE_BITS(bits) as_double((u64)(bits))
#define BITS_OF(value) as_uint(value)
#define BITS_OF_DOUBLE(value) as_ulong(value)

// A buffer is a memory object and an offset in bytes.
#define INPUT(type, name) __global char *name##_base, u64 name##_offset
#define WEIGHT INPUT
#define OUTPUT INPUT
#define BIND(type, name) __global type* name = (__global type*)(name##_base + name##_offset)

#define RELEASE_NEXT()
#define AWAIT_INPUTS()

FUNCTION float from_float16(u16 bits) { return vload_half(0, (const __private half*)&bits); }

FUNCTION u16 to_float16(float value) {
  u16 bits;
  vstore_half_rte(value, 0, (__private half*)&bits);
  return bits;
}
