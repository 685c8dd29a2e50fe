// A caller's tensors, checked against the model.
#pragma once

#include <vector>

#include "runtime/engine.h"

namespace tempra::runtime {

/// The symbols' values during one run. Those set within a subgraph are forgotten as it ends.
class Sizes {
 public:
  explicit Sizes(const ir::Symbols& symbols);

  const ir::Ints& values() const { return values_; }
  /// A negative size is an error.
  ir::Ints shape(const ir::Type& type) const;
  uint64_t bytes(const ir::Type& type) const;

  /// Sets a symbol that has no value. False if it has another, or if this one is out of its range.
  bool assign(int symbol, int64_t value);
  /// Whether `shape` is `sizes`, once each bare symbol with no value has taken its size.
  bool match(const Shape& shape, const ir::Ints& sizes);
  /// `shape` for a message, with what is known of each symbol.
  std::string describe(const Shape& shape) const;
  /// " (where batch is 3)", or nothing.
  std::string facts(const Shape& shape) const;

  size_t mark() const { return assigned_.size(); }
  /// Forgets all that was set since `mark`. Such symbols read as 0.
  void forget_since(size_t mark);

 private:
  const ir::Symbols* symbols_;
  ir::Ints values_;
  std::vector<bool> known_;
  std::vector<int> assigned_;
};

/// The bytes of a value of this type. A size that is negative counts as 0.
uint64_t byte_size(const ir::Type& type, const ir::Ints& symbols);

struct Request {
  Sizes sizes;
  std::vector<Tensor> inputs;   ///< In the model's order.
  std::vector<Tensor> outputs;  ///< The caller's, or empty for the run to make them.
  bool has_host_tensors = false;
  bool has_device_inputs = false;
  bool has_moved_inputs = false;     ///< From other devices, into copies that only this holds.
  const Profile* profile = nullptr;  ///< The narrowest that holds the sizes.
};

/// `outputs` is null where the run is to make them. The work on `callers`, if that is given, ends
/// before any input is moved between devices.
Request make_request(const Engine& engine, const TensorMap& inputs, const TensorMap* outputs,
                     device::Stream* callers = nullptr);

/// Fails unless the caller's output tensor has the shape of the result.
void check_output_shape(const Engine& engine, size_t index, const Tensor& given,
                        const Sizes& sizes);

/// Whether the device's kernels can use memory that is on `other`, as that is the same hardware.
bool can_reach(const device::Device& device, const Device& other);
/// Whether kernels use this tensor where it lies on the host, by `cuda_mapped_io`.
bool is_mapped(device::Device& device, const Tensor& tensor);

/// For tensors on the host or on this device.
bool overlap(const device::Device& device, const Tensor& a, const Tensor& b);

}  // namespace tempra::runtime
