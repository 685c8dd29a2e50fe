/* A custom operator for the CPU, in C. From the repository's root:
 *
 *   cc -shared -fPIC -Iinclude examples/operators/swiglu.c -o swiglu.so -lm
 */
#include "swiglu.h"

#include <math.h>

static const char* run(const tempra_run_call* call) {
  const tempra_operand* output = call->outputs[0];
  const float* x = call->inputs[0]->data;
  float* y = output->data;
  int64_t count = element_count(output);
  int64_t width = output->shape[output->rank - 1];
  float alpha = swiglu_alpha(call);
  for (int64_t i = 0; i < count; ++i) {
    const float* a = x + i / width * width + i;
    y[i] = a[0] / (1 + expf(-alpha * a[0])) * a[width];
  }
  return NULL;
}

const tempra_operator* const* tempra_operators(void) {
  static const tempra_operator swiglu = {sizeof swiglu, "com.example", "SwiGLU", 1,
                                         "cpu",         swiglu_shape,  run,      NULL};
  static const tempra_operator* const all[] = {&swiglu, NULL};
  return all;
}
