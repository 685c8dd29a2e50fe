/* Custom operators, for C and C++.
 *
 * Pass a tempra_operator to tempra::register_operator, or export tempra_operators from a shared
 * library, which need not link to Tempra. Structs start with their size and only grow at the end.
 * A dtype is ONNX's number for it, and tensors are dense and row-major. What a function is given
 * lasts until it returns. Functions may be called from many threads at once.
 */
#ifndef TEMPRA_OPERATOR_H
#define TEMPRA_OPERATOR_H

/* NOLINTBEGIN(modernize-*, readability-identifier-naming): this header is C. */
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* An attribute of the node. A single value is a list of one. */
typedef struct tempra_attribute {
  size_t struct_size;
  const int64_t* ints;
  size_t int_count;
  const double* reals;
  size_t real_count;
  const char* const* texts;
  size_t text_count;
} tempra_attribute;

/* A size that may be known only at run time. It is a handle, and not the number itself. */
typedef struct tempra_size {
  size_t id;
} tempra_size;

enum {
  TEMPRA_SIZE_ADD,
  TEMPRA_SIZE_SUBTRACT,
  TEMPRA_SIZE_MULTIPLY,
  TEMPRA_SIZE_DIVIDE, /* Rounds down. */
  TEMPRA_SIZE_MIN,
  TEMPRA_SIZE_MAX
};

typedef struct tempra_type {
  size_t struct_size;
  int32_t dtype;
  size_t rank;
  const tempra_size* shape;
} tempra_type;

/* What a shape function is given. */
typedef struct tempra_shape_call tempra_shape_call;
struct tempra_shape_call {
  size_t struct_size;
  void* user;
  const tempra_type* const* inputs;
  size_t input_count;
  size_t output_count;
  /* Null if the node lacks it. */
  const tempra_attribute* (*attribute)(const tempra_shape_call* call, const char* name);
  tempra_size (*constant)(const tempra_shape_call* call, int64_t value);
  tempra_size (*combine)(const tempra_shape_call* call, int operation, tempra_size a,
                         tempra_size b);
  /* Has every run check that two sizes are equal. */
  void (*require_equal)(const tempra_shape_call* call, tempra_size a, tempra_size b);
  void (*set_output)(const tempra_shape_call* call, size_t index, int32_t dtype, size_t rank,
                     const tempra_size* shape);
};

typedef struct tempra_operand {
  size_t struct_size;
  int32_t dtype;
  size_t rank;
  const int64_t* shape;
  void* data; /* On the operator's device. An input's must not be written. */
} tempra_operand;

/* What a run function is given. */
typedef struct tempra_run_call tempra_run_call;
struct tempra_run_call {
  size_t struct_size;
  void* user;
  const tempra_operand* const* inputs;
  size_t input_count;
  const tempra_operand* const* outputs;
  size_t output_count;
  const tempra_attribute* (*attribute)(const tempra_run_call* call, const char* name);
  /* On CUDA, the cudaStream_t to launch on, with its context current. There is no need to wait. */
  void* stream;
  /* What the context keeps for that stream, made on first use; null where it cannot be had, and the
   * run then fails with the reason. On CUDA: "cublas", "cublaslt", "cudnn" and "cusolver" (a
   * cusolverDnHandle_t), each bound to the stream; and for cuBLAS, which is in device pointer mode,
   * the addresses "float16_0", "float16_1", "float32_0", "float32_1", "int32_0" and "int32_1". */
  void* (*handle)(const tempra_run_call* call, const char* name);
};

/* One version of an operator, on one kind of device. Its functions return null, or a message that
 * lasts until the same thread calls them again. */
typedef struct tempra_operator {
  size_t struct_size;
  const char* domain;
  const char* name;
  /* The first version of the domain's opset that has this meaning; at least 1. */
  int64_t version;
  /* "cuda", or "cpu", which also serves any device that lacks its own, through copies. */
  const char* device;
  /* Sets every output. It is called when an engine is built or loaded, never in a run. */
  const char* (*shape)(const tempra_shape_call* call);
  /* Writes every output. It is not called if they are all empty. */
  const char* (*run)(const tempra_run_call* call);
  void* user;
} tempra_operator;

/* What a library of operators exports: a list that ends with null. */
__attribute__((visibility("default"))) const tempra_operator* const* tempra_operators(void);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, readability-identifier-naming) */

#endif
