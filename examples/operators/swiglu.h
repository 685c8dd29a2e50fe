/* com.example.SwiGLU: cuts the last axis of a float32 tensor into halves a and b, and gives
 * a * sigmoid(alpha * a) * b. This is what its CPU and CUDA libraries share. */
#ifndef SWIGLU_H
#define SWIGLU_H

#include <tempra/operator.h>

enum { FLOAT32 = 1, MOST_AXES = 8 };

static const char* swiglu_shape(const tempra_shape_call* call) {
  if (call->input_count != 1 || call->output_count != 1) return "expected one input and one output";
  const tempra_type* x = call->inputs[0];
  if (x->dtype != FLOAT32 || x->rank < 1 || x->rank > MOST_AXES) {
    return "expected float32 of rank 1 to 8";
  }
  tempra_size shape[MOST_AXES];
  for (size_t i = 0; i < x->rank; ++i) shape[i] = x->shape[i];
  tempra_size whole = shape[x->rank - 1];
  tempra_size half = call->combine(call, TEMPRA_SIZE_DIVIDE, whole, call->constant(call, 2));
  call->require_equal(call, whole, call->combine(call, TEMPRA_SIZE_ADD, half, half));
  shape[x->rank - 1] = half;
  call->set_output(call, 0, FLOAT32, x->rank, shape);
  return NULL;
}

static float swiglu_alpha(const tempra_run_call* call) {
  const tempra_attribute* alpha = call->attribute(call, "alpha");
  return alpha != NULL && alpha->real_count == 1 ? (float)alpha->reals[0] : 1;
}

static int64_t element_count(const tempra_operand* tensor) {
  int64_t count = 1;
  for (size_t i = 0; i < tensor->rank; ++i) count *= tensor->shape[i];
  return count;
}

#endif
