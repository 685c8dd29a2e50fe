// A custom operator for CUDA that uses the context's cuBLAS handle: y = x x' for a float32 matrix.
// From the repository's root:
//
//   nvcc -shared -Xcompiler -fPIC -Iinclude examples/operators/gram.cpp -lcublas -o gram.so
#include <cublas_v2.h>

#include "tempra/operator.h"

namespace {

constexpr int32_t kFloat32 = 1;

const char* shape(const tempra_shape_call* call) {
  if (call->input_count != 1 || call->inputs[0]->dtype != kFloat32 || call->inputs[0]->rank != 2) {
    return "expected one float32 matrix";
  }
  const tempra_size square[] = {call->inputs[0]->shape[0], call->inputs[0]->shape[0]};
  call->set_output(call, 0, kFloat32, 2, square);
  return nullptr;
}

const char* run(const tempra_run_call* call) {
  auto* cublas = static_cast<cublasHandle_t>(call->handle(call, "cublas"));
  const auto* zero = static_cast<const float*>(call->handle(call, "float32_0"));
  const auto* one = static_cast<const float*>(call->handle(call, "float32_1"));
  if (cublas == nullptr || zero == nullptr || one == nullptr) return "it needs cuBLAS";
  const auto* x = static_cast<const float*>(call->inputs[0]->data);
  int64_t rows = call->inputs[0]->shape[0];
  int64_t depth = call->inputs[0]->shape[1];
  int64_t step = depth > 0 ? depth : 1;
  cublasStatus_t status =
      cublasSgemm_64(cublas, CUBLAS_OP_T, CUBLAS_OP_N, rows, rows, depth, one, x, step, x, step,
                     zero, static_cast<float*>(call->outputs[0]->data), rows);
  return status == CUBLAS_STATUS_SUCCESS ? nullptr : cublasGetStatusString(status);
}

}  // namespace

const tempra_operator* const* tempra_operators() {
  static const tempra_operator custom = {sizeof custom, "com.example", "Gram", 1,
                                         "cuda",        shape,         run,    nullptr};
  static const tempra_operator* const all[] = {&custom, nullptr};
  return all;
}
