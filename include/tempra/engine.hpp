#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tempra/export.h"
#include "tempra/memory.hpp"
#include "tempra/tensor.hpp"

namespace tempra {

/// Tensors by their names in the model.
using TensorMap = std::map<std::string, Tensor, std::less<>>;

/// One dimension of an input or output. It is fixed where `min == max`.
struct DimInfo {
  std::string name;  ///< The model's name for it, or an expression in such names; empty if fixed.
  int64_t min = 0;
  int64_t opt = 0;             ///< The size that the engine was tuned at.
  std::optional<int64_t> max;  ///< Absent where the engine takes any size.
};

struct TensorInfo {
  std::string name;
  DType dtype = DType::float32;
  std::vector<DimInfo> shape;  ///< For a sequence, that of its items.
  bool ranked = true;          ///< If false, even the rank varies, and `shape` is empty.
  bool sequence = false;
  bool optional = false;  ///< It may be `Tensor::none()`. Such an input may also be left out.
};

/// The end of one enqueued run.
class TEMPRA_API Event {
 public:
  struct Impl;
  explicit Event(std::shared_ptr<Impl> impl) : impl_(std::move(impl)) {}

  /// Blocks until the run is complete. Errors found on the device (a bad index) are thrown here.
  void wait() const;

 private:
  std::shared_ptr<Impl> impl_;
};

struct ContextOptions {
  /// The caller's stream (a `cudaStream_t`; null is CUDA's default stream). Without one, the
  /// context makes its own.
  std::optional<void*> stream;
  /// "auto", "off", "segments" or "whole"; empty for the setting's value.
  std::string graph_mode;
  /// The caller's memory on the engine's device, in place of an arena of the context's own.
  /// Contexts whose runs never overlap may share one. A run that needs more is an error.
  std::optional<Tensor> arena;
  /// Gives that many bytes on the engine's device, in place of Tempra's pool: for the context's
  /// buffers, and for the outputs that `run` leaves there. Any thread may call it, or drop a
  /// result.
  std::function<Tensor(uint64_t bytes)> allocator;
};

struct LayerTime {
  std::string name;
  std::string tactic;
  double time_us = 0;
};

/// One caller's stream and arena. It serves one thread at a time and keeps its engine alive.
class TEMPRA_API Context {
 public:
  struct Impl;
  explicit Context(std::shared_ptr<Impl> impl) : impl_(std::move(impl)) {}

  /// Runs and waits. Inputs may be on the host or on the engine's device. The outputs are new
  /// tensors: on the device if any input was, else on the host.
  TensorMap run(const TensorMap& inputs);

  /// Starts a run into the caller's output tensors and returns at once. Tensors on the engine's
  /// device are used in place. All of them must live until the event completes.
  /// While the caller captures its stream, the run goes into that capture.
  Event enqueue(const TensorMap& inputs, const TensorMap& outputs);

  /// Runs layer by layer, and gives each layer's time in the order of the plan.
  std::vector<LayerTime> profile(const TensorMap& inputs);

  /// Waits for its runs, and gives its memory back to the device. Later runs take what they need.
  void trim();

 private:
  std::shared_ptr<Impl> impl_;
};

/// A model tuned for a device. It is immutable, and copies share it.
class TEMPRA_API Engine {
 public:
  struct Impl;
  explicit Engine(std::shared_ptr<Impl> impl) : impl_(std::move(impl)) {}

  const Device& device() const;
  /// In the model's order.
  const std::vector<TensorInfo>& inputs() const;
  const std::vector<TensorInfo>& outputs() const;

  /// As `Context::run`, and safe to call from many threads.
  TensorMap run(const TensorMap& inputs) const;
  Context context(const ContextOptions& options = {}) const;

  /// What it holds with its contexts. Outputs are their caller's, and do not count.
  MemoryStats memory_stats() const;
  /// Gives the device back what `run` has kept for later calls.
  void trim() const;

  /// Writes the engine file. A failure leaves any file already at `path` whole.
  void save(const std::filesystem::path& path) const;
  /// The JSON of `tempra inspect --json`.
  std::string inspect() const;
  /// The text of a policy file that pins each layer to its tactic and layouts.
  std::string pinning_policy() const;

 private:
  std::shared_ptr<Impl> impl_;
};

}  // namespace tempra
