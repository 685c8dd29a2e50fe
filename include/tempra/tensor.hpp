#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "tempra/export.h"

namespace tempra {

/// Element types, numbered as in ONNX. An element of fewer than 8 bits takes a byte of its own and
/// lies in the low bits, as in ml_dtypes.
enum class DType : int32_t {
  float32 = 1,
  uint8 = 2,
  int8 = 3,
  uint16 = 4,
  int16 = 5,
  int32 = 6,
  int64 = 7,
  string = 8,  ///< On the host alone. An element is a std::string.
  boolean = 9,
  float16 = 10,
  float64 = 11,
  uint32 = 12,
  uint64 = 13,
  bfloat16 = 16,
  float8_e4m3fn = 17,
  float8_e4m3fnuz = 18,
  float8_e5m2 = 19,
  float8_e5m2fnuz = 20,
  uint4 = 21,
  int4 = 22,
  float4_e2m1fn = 23,
  float8_e8m0fnu = 24,
  uint2 = 25,
  int2 = 26,
};

/// NumPy's name for the type: "float32", "bool", "bfloat16".
TEMPRA_API std::string_view dtype_name(DType dtype);
/// Bytes in one element.
TEMPRA_API size_t dtype_size(DType dtype);

/// A device by kind and logical index.
struct TEMPRA_API Device {
  std::string kind = "cpu";
  int index = 0;

  /// Reads "cpu", "cuda" or "cuda:1". It checks the spelling, not that the device is present.
  static Device parse(std::string_view text);
  /// "cpu" for the host, else "kind:index".
  std::string id() const;
  bool is_host() const { return kind == "cpu"; }
  bool operator==(const Device&) const = default;
};

/// A dense row-major array; or, as some models take and give, a sequence of those, or nothing.
/// Copies of a Tensor share its memory.
class TEMPRA_API Tensor {
 public:
  enum class Kind { array, sequence, none };

  Tensor() = default;
  /// Allocates host memory, aligned to 64 bytes and not initialized. Strings start empty.
  Tensor(DType dtype, std::vector<int64_t> shape);
  /// Wraps the caller's memory. `owner`, if given, lives as long as any copy of the tensor.
  static Tensor view(void* data, DType dtype, std::vector<int64_t> shape, Device device = {},
                     std::shared_ptr<void> owner = {});
  /// The items must be arrays of this dtype. The sequence itself has no elements.
  static Tensor sequence(DType dtype, std::vector<Tensor> items);
  /// An optional input or output that has no value.
  static Tensor none();

  Kind kind() const { return kind_; }
  /// Empty, unless it is a sequence.
  const std::vector<Tensor>& items() const;
  DType dtype() const { return dtype_; }
  const std::vector<int64_t>& shape() const { return shape_; }
  const Device& device() const { return device_; }
  /// The number of elements.
  int64_t size() const { return size_; }
  size_t byte_size() const { return static_cast<size_t>(size_) * dtype_size(dtype_); }
  /// An address on `device()`. It may be null where the tensor is empty.
  template <typename T = void>
  T* data() const {
    return static_cast<T*>(data_);
  }

 private:
  DType dtype_ = DType::float32;
  Kind kind_ = Kind::array;
  std::vector<int64_t> shape_ = {0};
  int64_t size_ = 0;
  Device device_;
  void* data_ = nullptr;
  std::shared_ptr<void> owner_;
};

}  // namespace tempra
