// oneDNN's C API, loaded on first use.
#pragma once

#include <oneapi/dnnl/dnnl.h>
#include <oneapi/dnnl/dnnl_debug.h>
#include <oneapi/dnnl/dnnl_threadpool.h>

#include <clocale>
#include <memory>

namespace tempra::cpu::onednn {

#define TEMPRA_ONEDNN_FUNCTIONS(X)             \
  X(version)                                   \
  X(status2str)                                \
  X(engine_create)                             \
  X(threadpool_interop_set_max_concurrency)    \
  X(threadpool_interop_stream_create)          \
  X(stream_destroy)                            \
  X(memory_desc_create_with_strides)           \
  X(memory_desc_create_with_tag)               \
  X(memory_desc_get_size)                      \
  X(memory_desc_destroy)                       \
  X(memory_create)                             \
  X(memory_set_data_handle)                    \
  X(memory_destroy)                            \
  X(post_ops_create)                           \
  X(post_ops_append_binary)                    \
  X(post_ops_append_eltwise)                   \
  X(post_ops_destroy)                          \
  X(primitive_attr_create)                     \
  X(primitive_attr_set_fpmath_mode)            \
  X(primitive_attr_set_deterministic)          \
  X(primitive_attr_set_post_ops)               \
  X(primitive_attr_set_scratchpad_mode)        \
  X(primitive_attr_destroy)                    \
  X(convolution_forward_primitive_desc_create) \
  X(matmul_primitive_desc_create)              \
  X(reorder_primitive_desc_create)             \
  X(primitive_desc_query)                      \
  X(primitive_desc_query_md)                   \
  X(primitive_desc_destroy)                    \
  X(primitive_create)                          \
  X(primitive_execute)                         \
  X(primitive_destroy)

struct Library {
#define TEMPRA_DECLARE(name) decltype(&dnnl_##name) name = nullptr;
  TEMPRA_ONEDNN_FUNCTIONS(TEMPRA_DECLARE)
#undef TEMPRA_DECLARE
  decltype(&::uselocale) use_locale = nullptr;  ///< Of its own C library, if it has one.
  dnnl_engine_t engine = nullptr;
};

/// Null where it cannot be used, which the first call warns of. It readies the calling thread.
const Library* find_library();

/// For use once find_library has given one.
inline const Library& dnnl() { return *find_library(); }

/// Throws unless the status is success: as `unsupported` where oneDNN lacks what was asked for.
void check(dnnl_status_t status, const char* doing);

template <typename T>
using Owned = std::unique_ptr<T, dnnl_status_t (*)(T*)>;

/// Calls `create(&object, arguments...)`.
template <typename T, typename Create, typename... Arguments>
Owned<T> make(dnnl_status_t (*destroy)(T*), const char* doing, Create create,
              Arguments... arguments) {
  T* object = nullptr;
  check(create(&object, arguments...), doing);
  return {object, destroy};
}

}  // namespace tempra::cpu::onednn
