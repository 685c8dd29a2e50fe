// What the tensor-core kernels share. It follows the generator's prelude. ELEMENT is f16, bf16,
// tf32, e4m3, or with INTEGERS s8 or u8, of ELEMENT_BYTES; in bytes, all have the same tiles and
// fragments.

#define QUOTE_(text) #text
#define QUOTE(text) QUOTE_(text)
#define ELEMENT_NAME QUOTE(ELEMENT)
#if INTEGERS
typedef int Sum;
#define SUM_REGISTER "+r"
#define PRODUCT_TYPES ".s32." ELEMENT_NAME ".s8"
#define NOT_NEGATED ""
#else
typedef float Sum;
#define SUM_REGISTER "+f"
#define PRODUCT_TYPES ".f32." ELEMENT_NAME "." ELEMENT_NAME
#define NOT_NEGATED ", 1, 1"
#endif
#if ELEMENT_BYTES == 2
#define PRODUCT_DEPTH "k16"
#define NOT_TRANSPOSED ", 0, 0"
#elif ELEMENT_BYTES == 1
#define PRODUCT_DEPTH "k32"
#define NOT_TRANSPOSED ""
#else
#define PRODUCT_DEPTH "k8"
#define NOT_TRANSPOSED ""
#endif

// Tensor cores would truncate float32 to TF32, which biases every sum.
FUNCTION u32 rounded(u32 bits) {
#if ELEMENT_BYTES == 4
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(FLOAT_BITS(bits)));
#endif
  return bits;
}

FUNCTION u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// Two elements in one register, `low` first in memory.
FUNCTION u32 pack(float low, float high) {
  u32 pair;
  asm("cvt.rn." ELEMENT_NAME "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

FUNCTION float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Starts copying 16 bytes to shared memory; zeros where the source is not `valid`.
FUNCTION void copy_async(u32 to, const void* from, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(valid ? 16 : 0)
               : "memory");
}

FUNCTION void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int pending>
FUNCTION void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory");
}

// Four 8x8 matrices; lane i gives the address of row i % 8 of matrix i / 8.
FUNCTION void load_matrices(u32 (&to)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row)
               : "memory");
}

FUNCTION void load_matrices_transposed(u32 (&to)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row)
               : "memory");
}

// sum[16, 8] += a b within a warp, 32 bytes deep.
FUNCTION void multiply_add(float* sum, const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8" PRODUCT_DEPTH ".row.col" PRODUCT_TYPES
      ".f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
