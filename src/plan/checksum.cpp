#include "plan/checksum.h"

#include <fmt/core.h>

#include <vector>

#include "base/settings.h"
#include "base/threads.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace tempra::plan {

uint64_t checksum(std::span<const std::string_view> parts) {
  XXH3_state_t state{};
  XXH3_64bits_reset(&state);
  for (std::string_view part : parts) {
    if (!part.empty()) XXH3_64bits_update(&state, part.data(), part.size());
  }
  return XXH3_64bits_digest(&state);
}

uint64_t checksum_in_chunks(std::span<const std::string_view> parts,
                            const std::function<void(std::string_view)>& done) {
  constexpr size_t kChunk = size_t{16} << 20;
  std::vector<std::vector<std::string_view>> chunks;
  size_t room = 0;
  for (std::string_view rest : parts) {
    while (!rest.empty()) {
      if (room == 0) {
        chunks.emplace_back();
        room = kChunk;
      }
      size_t taken = chunks.back().emplace_back(rest.substr(0, room)).size();
      rest.remove_prefix(taken);
      room -= taken;
    }
  }
  std::vector<uint64_t> sums(chunks.size());
  run_in_parallel(chunks.size(), config::build_threads(), [&](size_t i) {
    sums[i] = checksum(chunks[i]);
    for (size_t k = 0; done && k < chunks[i].size(); ++k) done(chunks[i][k]);
  });
  return checksum({reinterpret_cast<const char*>(sums.data()), sums.size() * sizeof sums[0]});
}

std::string digest(std::string_view bytes) {
  XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

}  // namespace tempra::plan
