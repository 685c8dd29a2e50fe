#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>

namespace tempra::plan {

/// The 64-bit XXH3 hash of the parts, end to end.
uint64_t checksum(std::span<const std::string_view> parts);
inline uint64_t checksum(std::string_view bytes) { return checksum({&bytes, 1}); }

/// The checksum of the checksums of each 16 MiB of the parts, so that threads can share the work.
/// They tell `done` of the bytes that they have read.
uint64_t checksum_in_chunks(std::span<const std::string_view> parts,
                            const std::function<void(std::string_view)>& done = {});

/// The 128-bit XXH3 hash in hexadecimal, to stand for the bytes in a key.
std::string digest(std::string_view bytes);

}  // namespace tempra::plan
