#include "dlpack.h"

#include <dlfcn.h>
#include <nanobind/ndarray.h>

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "objects.h"
#include "tempra/devices.hpp"
#include "tempra/error.hpp"

namespace tempra::python {
namespace {

using nb::dlpack::dltensor;
using Code = nb::dlpack::dtype_code;

// The parts of the DLPack 1.x ABI that nanobind does not declare.
struct ManagedTensor {
  dltensor tensor;
  void* manager;
  void (*deleter)(ManagedTensor*);
};

struct VersionedTensor {
  uint32_t major, minor;
  void* manager;
  void (*deleter)(VersionedTensor*);
  uint64_t flags;
  dltensor tensor;
};

struct ExchangeTable {
  uint32_t major, minor;
  void* previous_table;
  void* allocate;
  int (*export_tensor)(void* object, VersionedTensor** out);
  void* import_tensor;
  void* borrow_tensor;
  int (*current_stream)(int32_t device_type, int32_t device_id, void** out);
};

constexpr uint64_t read_only_flag = 1;
constexpr uint64_t copied_flag = 2;

struct TypeName {
  DType dtype;
  Code code;
};

// The numbers are DLPack 1.1's codes. It packs the types of fewer than 8 bits, which Tempra does
// not.
constexpr TypeName type_names[] = {
    {DType::float32, Code::Float},      {DType::float16, Code::Float},
    {DType::float64, Code::Float},      {DType::int8, Code::Int},
    {DType::int16, Code::Int},          {DType::int32, Code::Int},
    {DType::int64, Code::Int},          {DType::uint8, Code::UInt},
    {DType::uint16, Code::UInt},        {DType::uint32, Code::UInt},
    {DType::uint64, Code::UInt},        {DType::boolean, Code::Bool},
    {DType::bfloat16, Code::Bfloat},    {DType::float8_e4m3fn, Code{10}},
    {DType::float8_e4m3fnuz, Code{11}}, {DType::float8_e5m2, Code{12}},
    {DType::float8_e5m2fnuz, Code{13}}, {DType::float8_e8m0fnu, Code{14}},
};

nb::dlpack::dtype encode(const TypeName& type) {
  return {static_cast<uint8_t>(type.code), static_cast<uint8_t>(8 * dtype_size(type.dtype)), 1};
}

[[noreturn]] void refuse(const std::string& message) {
  throw Error(ErrorCode::invalid_argument, message);
}

DType dtype_of(const dltensor& tensor) {
  for (const TypeName& type : type_names) {
    if (encode(type) == tensor.dtype) return type.dtype;
  }
  refuse("Tempra has no type for DLPack's type code " + std::to_string(tensor.dtype.code) +
         " with " + std::to_string(tensor.dtype.bits) + " bits");
}

/// DLPack has the driver's numbers. Tempra's are fixed by the time that a tensor has been used.
Device cuda_device(int ordinal) {
  static std::map<int, Device> known;  // Guarded by the GIL.
  if (auto found = known.find(ordinal); found != known.end()) return found->second;
  Device device = unlocked([&] { return logical_device("cuda", ordinal); });
  return known[ordinal] = device;
}

Device device_of(const dltensor& tensor) {
  switch (tensor.device.device_type) {
    case nb::device::cpu::value:
    case nb::device::cuda_host::value: return {};
    case nb::device::cuda::value:
    case nb::device::cuda_managed::value: return cuda_device(tensor.device.device_id);
    default:
      refuse("expected a tensor on the host or a CUDA device, found DLPack's device type " +
             std::to_string(tensor.device.device_type));
  }
}

bool is_dense(const dltensor& tensor) {
  if (!tensor.strides || std::count(tensor.shape, tensor.shape + tensor.ndim, 0) > 0) return true;
  int64_t stride = 1;
  for (int axis = tensor.ndim - 1; axis >= 0; --axis) {
    if (tensor.shape[axis] != 1 && tensor.strides[axis] != stride) return false;
    stride *= tensor.shape[axis];
  }
  return true;
}

Tensor view(const dltensor& tensor, std::vector<int64_t>* strides) {
  const DType dtype = dtype_of(tensor);
  if (!is_dense(tensor)) {
    if (strides == nullptr)
      refuse("expected a contiguous row-major tensor, found a strided one; pass a contiguous copy");
    strides->assign(tensor.strides, tensor.strides + tensor.ndim);
  }
  char* data = static_cast<char*>(tensor.data) + tensor.byte_offset;
  if (reinterpret_cast<uintptr_t>(data) % dtype_size(dtype) != 0) {
    refuse("the tensor's address is not a multiple of its element size; pass a copy");
  }
  return Tensor::view(data, dtype, {tensor.shape, tensor.shape + tensor.ndim}, device_of(tensor));
}

Tensor view(const VersionedTensor& managed, bool writable,
            std::vector<int64_t>* strides = nullptr) {
  if (managed.major != 1) refuse("expected DLPack 1, found " + std::to_string(managed.major));
  if (writable && (managed.flags & (read_only_flag | copied_flag))) {
    refuse("expected a writable tensor, found a read-only one");
  }
  return view(managed.tensor, strides);
}

const ExchangeTable* exchange_table(nb::handle type) {
  static PyObject* const attribute = PyUnicode_InternFromString("__dlpack_c_exchange_api__");
  const nb::object capsule = nb::getattr(type, attribute, nb::none());
  if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) return nullptr;
  const auto* table =
      static_cast<ExchangeTable*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  return table->major == 1 ? table : nullptr;
}

template <typename... Arguments>
void call_driver(const char* name, Arguments... arguments) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  void* function = driver ? dlsym(driver, name) : nullptr;
  if (!function) throw Error(ErrorCode::device, std::string("the CUDA driver lacks ") + name);
  if (const int status = reinterpret_cast<int (*)(Arguments...)>(function)(arguments...)) {
    throw Error(ErrorCode::device, std::string("while waiting for the inputs, ") + name +
                                       " failed with CUDA error " + std::to_string(status));
  }
}

}  // namespace

Buffer from_capsule(const nb::capsule& capsule, bool writable, std::vector<int64_t>* strides) {
  // The capsule is not renamed as used, so its own destructor releases the tensor.
  PyObject* object = capsule.ptr();
  if (PyCapsule_IsValid(object, "dltensor_versioned")) {
    void* managed = PyCapsule_GetPointer(object, "dltensor_versioned");
    return {view(*static_cast<VersionedTensor*>(managed), writable, strides), capsule};
  }
  if (!PyCapsule_IsValid(object, "dltensor")) refuse("__dlpack__ gave no unused DLPack capsule");
  void* managed = PyCapsule_GetPointer(object, "dltensor");
  return {view(static_cast<ManagedTensor*>(managed)->tensor, strides), capsule};
}

std::optional<Buffer> from_exchange_table(nb::handle object, std::optional<void*> stream,
                                          bool writable) {
  const ExchangeTable* table = exchange_table(object.type());
  if (!table) return std::nullopt;
  VersionedTensor* managed = nullptr;
  if (table->export_tensor(object.ptr(), &managed) != 0) {
    PyErr_Clear();  // __dlpack__ gives the reason.
    return std::nullopt;
  }
  const nb::capsule owner(managed, [](void* pointer) noexcept {
    auto* tensor = static_cast<VersionedTensor*>(pointer);
    if (tensor->deleter) tensor->deleter(tensor);
  });
  Buffer buffer{view(*managed, writable), owner};
  if (!buffer.tensor.device().is_host()) {
    const nb::dlpack::device device = managed->tensor.device;
    void* current = nullptr;
    if (table->current_stream(device.device_type, device.device_id, &current) != 0) {
      PyErr_Clear();
      return std::nullopt;
    }
    if (stream != current) return std::nullopt;
  }
  return buffer;
}

nb::object to_capsule(const Tensor& tensor) {
  struct Export {
    ManagedTensor managed;
    Tensor tensor;
    std::vector<int64_t> shape;
  };
  const bool host = tensor.device().is_host();
  if (!host && tensor.device().kind != "cuda") {
    refuse("DLPack cannot share memory on " + tensor.device().id());
  }
  const auto* type =
      std::find_if(std::begin(type_names), std::end(type_names),
                   [&](const TypeName& name) { return name.dtype == tensor.dtype(); });
  if (type == std::end(type_names)) {
    refuse("DLPack cannot share a tensor of " + std::string(dtype_name(tensor.dtype())) +
           "; copy it with numpy()");
  }
  const int ordinal = host ? 0 : unlocked([&] { return physical_index(tensor.device()); });
  auto* exported = new Export{{}, tensor, tensor.shape()};
  exported->managed.manager = exported;
  exported->managed.deleter = [](ManagedTensor* self) {
    delete static_cast<Export*>(self->manager);
  };
  dltensor& out = exported->managed.tensor;
  out.data = tensor.data();
  out.device = {host ? nb::device::cpu::value : nb::device::cuda::value, ordinal};
  out.ndim = static_cast<int32_t>(exported->shape.size());
  out.shape = exported->shape.data();
  out.dtype = encode(*type);
  PyObject* capsule = PyCapsule_New(&exported->managed, "dltensor", [](PyObject* self) {
    if (!PyCapsule_IsValid(self, "dltensor")) return;  // A consumer has taken the tensor.
    auto* managed = static_cast<ManagedTensor*>(PyCapsule_GetPointer(self, "dltensor"));
    managed->deleter(managed);
  });
  if (!capsule) {
    delete exported;
    throw nb::python_error();
  }
  return nb::steal(capsule);
}

void wait_for_default_stream(const Device& logical) {
  if (logical.kind != "cuda") return;
  int device = 0;
  void* context = nullptr;
  call_driver("cuDeviceGet", &device, physical_index(logical));
  call_driver("cuDevicePrimaryCtxRetain", &context, device);
  call_driver("cuCtxPushCurrent_v2", context);
  auto restore = [&] {
    call_driver("cuCtxPopCurrent_v2", &context);
    call_driver("cuDevicePrimaryCtxRelease_v2", device);
  };
  try {
    call_driver("cuStreamSynchronize", static_cast<void*>(nullptr));
  } catch (const Error&) {
    restore();
    throw;
  }
  restore();
}

}  // namespace tempra::python
