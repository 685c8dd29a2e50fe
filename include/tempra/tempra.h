/* Tempra's C API. docs/c.md describes it.
 *
 * A function that returns an int gives 0, or a TEMPRA_ERROR_ code; tempra_last_error then has the
 * message, and any handle that it was to give is NULL. Each handle has its destroy function, which
 * accepts NULL. Handles may be destroyed in any order.
 */
#ifndef TEMPRA_TEMPRA_H
#define TEMPRA_TEMPRA_H

/* NOLINTBEGIN(modernize-*, readability-identifier-naming): this header is C. */
#include <stddef.h>
#include <stdint.h>

#include "tempra/export.h"

#ifdef __cplusplus
extern "C" {
#endif

/* As tempra::ErrorCode. */
enum {
  TEMPRA_ERROR_INVALID_ARGUMENT = 1,
  TEMPRA_ERROR_INVALID_MODEL = 2,
  TEMPRA_ERROR_UNSUPPORTED = 3,
  TEMPRA_ERROR_INVALID_ENGINE = 4,
  TEMPRA_ERROR_IO = 5,
  TEMPRA_ERROR_DEVICE = 6,
  TEMPRA_ERROR_OUT_OF_MEMORY = 7,
  TEMPRA_ERROR_CANCELLED = 8,
  TEMPRA_ERROR_INTERNAL = 9
};

/* A dtype is ONNX's number for it. These are the common ones; tensor.hpp has all. */
enum {
  TEMPRA_FLOAT32 = 1,
  TEMPRA_UINT8 = 2,
  TEMPRA_INT8 = 3,
  TEMPRA_INT32 = 6,
  TEMPRA_INT64 = 7,
  TEMPRA_BOOL = 9,
  TEMPRA_FLOAT16 = 10,
  TEMPRA_FLOAT64 = 11,
  TEMPRA_BFLOAT16 = 16
};

typedef struct tempra_options tempra_options;
typedef struct tempra_tensors tempra_tensors; /* Tensors by name. */
typedef struct tempra_engine tempra_engine;   /* Any number of threads may use one at once. */
typedef struct tempra_context tempra_context; /* One thread at a time may use one. */
typedef struct tempra_run tempra_run;         /* An enqueued run. */

/* A dense row-major array. Only Tempra makes these, so the struct may grow at its end. */
typedef struct tempra_tensor {
  const char* name;
  int32_t dtype;
  size_t rank;
  const int64_t* shape;
  const char* device; /* Such as "cpu" or "cuda:0". */
  void* data;
  size_t bytes;
} tempra_tensor;

TEMPRA_API const char* tempra_version(void);
/* That of this thread's last failure. It lasts until its next one. */
TEMPRA_API const char* tempra_last_error(void);
TEMPRA_API int tempra_set_setting(const char* name, const char* value);
TEMPRA_API int tempra_load_operators(const char* library);

TEMPRA_API int tempra_tensors_create(tempra_tensors** tensors);
TEMPRA_API void tempra_tensors_destroy(tempra_tensors* tensors);
/* Wraps the caller's memory, in place of any tensor of that name. A NULL device is the host. */
TEMPRA_API int tempra_tensors_set(tempra_tensors* tensors, const char* name, int32_t dtype,
                                  size_t rank, const int64_t* shape, const void* data,
                                  const char* device);
/* NULL past the last, or if there is none of that name. It lasts until `tensors` changes. */
TEMPRA_API const tempra_tensor* tempra_tensors_at(const tempra_tensors* tensors, size_t index);
TEMPRA_API const tempra_tensor* tempra_tensors_find(const tempra_tensors* tensors,
                                                    const char* name);

TEMPRA_API int tempra_options_create(tempra_options** options);
TEMPRA_API void tempra_options_destroy(tempra_options* options);
/* Such as ("precision", "fp16") or ("memory_limit", "2G"). */
TEMPRA_API int tempra_options_set(tempra_options* options, const char* name, const char* value);
/* Gives an input a range of shapes. A name that is repeated starts the next profile. */
TEMPRA_API int tempra_options_add_shape(tempra_options* options, const char* input, size_t rank,
                                        const int64_t* min, const int64_t* opt, const int64_t* max);
/* Copies a sample of the inputs, for calibration. */
TEMPRA_API int tempra_options_add_sample(tempra_options* options, const tempra_tensors* inputs);

/* `options` may be NULL. The runtime library lacks the two that build. */
TEMPRA_API int tempra_build(const char* path, const tempra_options* options,
                            tempra_engine** engine);
TEMPRA_API int tempra_build_bytes(const void* model, size_t size, const tempra_options* options,
                                  tempra_engine** engine);
TEMPRA_API int tempra_load(const char* path, const tempra_options* options, tempra_engine** engine);
TEMPRA_API void tempra_engine_destroy(tempra_engine* engine);
TEMPRA_API int tempra_engine_save(const tempra_engine* engine, const char* path);

/* What these four give is the engine's, and lasts as long. The tensors are in the model's order,
 * with no data, and with -1 for a size or a rank that varies. The JSON is that of `tempra inspect`.
 */
TEMPRA_API const char* tempra_engine_device(const tempra_engine* engine);
TEMPRA_API const tempra_tensors* tempra_engine_inputs(const tempra_engine* engine);
TEMPRA_API const tempra_tensors* tempra_engine_outputs(const tempra_engine* engine);
TEMPRA_API int tempra_engine_inspect(const tempra_engine* engine, const char** json);

/* Runs and waits. The outputs own their memory, which is on the device if any input's was. */
TEMPRA_API int tempra_engine_run(const tempra_engine* engine, const tempra_tensors* inputs,
                                 tempra_tensors** outputs);

/* `stream` points to the caller's cudaStream_t, or is NULL for a stream of the context's own. */
TEMPRA_API int tempra_context_create(const tempra_engine* engine, const void* stream,
                                     tempra_context** context);
TEMPRA_API void tempra_context_destroy(tempra_context* context);
/* Starts a run into the caller's outputs. All the tensors' memory must last until it is complete.
 */
TEMPRA_API int tempra_context_enqueue(tempra_context* context, const tempra_tensors* inputs,
                                      const tempra_tensors* outputs, tempra_run** run);
/* Errors that were found on the device, such as a bad index, are given here. */
TEMPRA_API int tempra_run_wait(const tempra_run* run);
TEMPRA_API void tempra_run_destroy(tempra_run* run);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, readability-identifier-naming) */

#endif
