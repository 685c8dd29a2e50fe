// What NVML tells of a GPU, for which no context is needed.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace tempra::cuda {

/// Such as "580.95.05"; empty without NVML.
std::string driver_release();
std::optional<uint64_t> memory_free_at(const std::string& pci_id);

}  // namespace tempra::cuda
