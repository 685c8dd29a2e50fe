// Requests joined along their first axis.
#pragma once

#include <string>
#include <vector>

#include "tempra/engine.hpp"

namespace tempra::server {

/// The sizes of a batch that an engine is given.
struct Batching {
  int64_t least = 1;
  int64_t most = 0;     ///< 0 where requests run alone.
  std::string why_not;  ///< In that case.
};

/// Requests are joined only if a trial shows that none bears on another's answer.
Batching find_batching(const Engine& engine, int64_t max_batch);

/// The size of the first axis, if all inputs agree on it; else 0.
int64_t rows_of(const TensorMap& inputs);
/// Whether the two differ in nothing but that size and their values.
bool can_join(const TensorMap& a, const TensorMap& b);

/// One run for all. Each request's outputs are views of the whole.
std::vector<TensorMap> run_joined(Context& context, const std::vector<const TensorMap*>& requests);

}  // namespace tempra::server
