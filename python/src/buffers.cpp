#include "buffers.h"

#include <memory>

namespace tempra::python {
namespace {

std::optional<DType> dtype_of(const Py_buffer& view) {
  if (view.format[0] == '\0' || view.format[1] != '\0') return std::nullopt;
  switch (view.format[0]) {
    case '?': return DType::boolean;
    case 'e': return DType::float16;
    case 'f': return DType::float32;
    case 'd': return DType::float64;
    case 'b': return DType::int8;
    case 'B': return DType::uint8;
    case 'i': return DType::int32;
    case 'l':
    case 'q': return view.itemsize == 8 ? DType::int64 : DType::int32;
    default: return std::nullopt;
  }
}

int lend_bytes(PyObject* self, Py_buffer* view, int flags) {
  const Tensor& tensor = nb::inst_ptr<Buffer>(self)->tensor;
  if (!tensor.device().is_host() || tensor.dtype() == DType::string) {
    view->obj = nullptr;
    PyErr_SetString(PyExc_BufferError, "only numbers on the host can be read as bytes");
    return -1;
  }
  return PyBuffer_FillInfo(view, self, tensor.data(), static_cast<Py_ssize_t>(tensor.byte_size()),
                           0, flags);
}

}  // namespace

std::optional<Buffer> from_plain_array(nb::handle object, bool writable) {
  static const nb::handle array_type =
      nb::object(nb::module_::import_("numpy").attr("ndarray")).release();
  if (!object.type().is(array_type)) return std::nullopt;
  Py_buffer view;
  const int flags = PyBUF_C_CONTIGUOUS | PyBUF_FORMAT | (writable ? PyBUF_WRITABLE : 0);
  if (PyObject_GetBuffer(object.ptr(), &view, flags) != 0) {
    PyErr_Clear();
    return std::nullopt;
  }
  // The array's memory stays for as long as the array does.
  const std::unique_ptr<Py_buffer, void (*)(Py_buffer*)> release(&view, PyBuffer_Release);
  const std::optional<DType> dtype = dtype_of(view);
  if (!dtype || reinterpret_cast<uintptr_t>(view.buf) % view.itemsize != 0) return std::nullopt;
  return Buffer{Tensor::view(view.buf, *dtype, {view.shape, view.shape + view.ndim}),
                nb::borrow(object)};
}

const PyType_Slot* buffer_slots() {
  static const PyType_Slot slots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(lend_bytes)}, {}};
  return slots;
}

}  // namespace tempra::python
