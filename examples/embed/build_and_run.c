/* Runs a model on ones, with 4 for each size that varies, and prints a checksum of its first
 * output.
 *
 *   cc build_and_run.c $(pkg-config --cflags --libs tempra) && ./a.out MODEL.onnx
 */
#include <stdio.h>
#include <stdlib.h>
#include <tempra/tempra.h>

enum { MOST = 16 };

static void check(int status) {
  if (status == 0) return;
  fprintf(stderr, "%s\n", tempra_last_error());
  exit(1);
}

static void* add_ones(tempra_tensors* inputs, const tempra_tensor* wanted) {
  int64_t shape[MOST];
  size_t count = 1;
  if (wanted->rank > MOST) exit(1);
  for (size_t i = 0; i < wanted->rank; ++i) {
    shape[i] = wanted->shape[i] < 0 ? 4 : wanted->shape[i];
    count *= (size_t)shape[i];
  }
  const int32_t dtype = wanted->dtype == TEMPRA_INT64 ? TEMPRA_INT64 : TEMPRA_FLOAT32;
  void* data = calloc(count, sizeof(int64_t));
  for (size_t i = 0; data != NULL && i < count; ++i) {
    if (dtype == TEMPRA_INT64) ((int64_t*)data)[i] = 1;
    if (dtype == TEMPRA_FLOAT32) ((float*)data)[i] = 1;
  }
  check(tempra_tensors_set(inputs, wanted->name, dtype, wanted->rank, shape, data, NULL));
  return data;
}

int main(int argc, char** argv) {
  tempra_options* options;
  tempra_engine* engine;
  tempra_tensors *inputs, *outputs;
  void* memory[MOST] = {0};
  if (argc != 2) return 2;

  check(tempra_options_create(&options));
  check(tempra_options_set(options, "effort", "1"));
  check(tempra_build(argv[1], options, &engine));

  check(tempra_tensors_create(&inputs));
  for (size_t i = 0; i < MOST; ++i) {
    const tempra_tensor* wanted = tempra_tensors_at(tempra_engine_inputs(engine), i);
    if (wanted != NULL) memory[i] = add_ones(inputs, wanted);
  }
  check(tempra_engine_run(engine, inputs, &outputs));

  const tempra_tensor* output = tempra_tensors_at(outputs, 0);
  double sum = 0;
  for (size_t i = 0; output->dtype == TEMPRA_FLOAT32 && i < output->bytes / sizeof(float); ++i) {
    const float value = ((const float*)output->data)[i];
    sum += (value < 0 ? -value : value) * (double)(i % 3);
  }
  printf("%g\n", sum);

  tempra_tensors_destroy(outputs);
  tempra_tensors_destroy(inputs);
  tempra_engine_destroy(engine);
  tempra_options_destroy(options);
  for (size_t i = 0; i < MOST; ++i) free(memory[i]);
  return 0;
}
