// Tensors to and from other libraries, through DLPack.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>

#include "tempra/tensor.hpp"

namespace tempra::python {

namespace nb = nanobind;

/// A tensor, and the Python object that keeps its memory alive where Tempra does not own it. The
/// two stay apart so that the library's threads never release a Python object.
struct Buffer {
  Tensor tensor;
  nb::object owner;
};

/// Views the tensor in a DLPack capsule, which becomes its owner. It must be dense, unless there
/// is a place for its `strides`.
Buffer from_capsule(const nb::capsule& capsule, bool writable,
                    std::vector<int64_t>* strides = nullptr);

/// Views `object` through DLPack's C exchange table, which is many times faster than `__dlpack__`
/// but orders no streams. Gives nothing where the type has no table, or where the tensor is on a
/// GPU and its library's current stream is not `stream`.
std::optional<Buffer> from_exchange_table(nb::handle object, std::optional<void*> stream,
                                          bool writable);

/// A DLPack capsule that shares the memory of `tensor`.
nb::object to_capsule(const Tensor& tensor);

/// Blocks until the work queued on a CUDA device's legacy default stream is done. For any other
/// kind of device it does nothing. Call it without the GIL.
void wait_for_default_stream(const Device& device);

}  // namespace tempra::python
