// Layers that a device does not claim. They run on the CPU, between copies of their operands.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "device/stream.h"

namespace tempra::device {

/// The CPU's tactics for the region, under names that any device takes.
std::vector<Tactic> list_host_tactics(const tempra_region& region);
/// For one of those names, the CPU's own.
std::optional<std::string> host_tactic(std::string_view name);

/// Such a layer at fixed sizes.
class HostLayer {
 public:
  HostLayer(const Kernel& kernel, Stream& stream, std::span<const int64_t> symbols);

  /// The operands are on the stream's device, but for the weights, which are on the host.
  void launch(const tempra_buffer* inputs, const tempra_buffer* outputs, uint32_t tag) const;

 private:
  Stream& stream_;
  Prepared prepared_;
  std::vector<std::optional<uint64_t>> input_sizes_;  // None for a weight.
  std::vector<uint64_t> output_sizes_;
};

}  // namespace tempra::device
