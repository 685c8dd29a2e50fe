#include "batches.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "elements.h"
#include "tempra/tempra.hpp"

namespace tempra::server {
namespace {

std::vector<int64_t> with_rows(std::vector<int64_t> shape, int64_t rows) {
  shape[0] = rows;
  return shape;
}

std::string find_obstacle(const Engine& engine) {
  if (engine.inputs().empty()) return "it has no inputs";
  for (const auto* side : {&engine.inputs(), &engine.outputs()}) {
    for (const TensorInfo& tensor : *side) {
      if (tensor.optional || tensor.dtype == DType::string)
        return fmt::format("'{}' is optional, or holds strings", tensor.name);
      if (tensor.shape.empty() || tensor.shape[0].max == tensor.shape[0].min)
        return fmt::format("'{}' has no first axis that varies", tensor.name);
    }
  }
  // Such as the one scale of DynamicQuantizeLinear, which a trial may miss.
  const nlohmann::json nodes = nlohmann::json::parse(engine.inspect()).at("batch_reductions");
  if (nodes.empty()) return {};
  return fmt::format("node '{}' combines the rows", nodes[0].get<std::string>());
}

bool agree(const Tensor& a, const Tensor& b, double tolerance) {
  if (a.shape() != b.shape()) return false;
  double difference = 0;
  double size = 0;
  for (int64_t i = 0; i < a.size(); ++i) {
    const double x = number_at(a, i);
    const double y = number_at(b, i);
    if (std::isfinite(x) && std::isfinite(y)) {
      difference += (x - y) * (x - y);
      size += y * y;
    } else if (x != y && !(std::isnan(x) && std::isnan(y))) {
      return false;
    }
  }
  return difference <= tolerance * tolerance * size;
}

/// With the sizes unchanged the same kernels run, so another neighbour must change next to nothing.
/// Another place or size may round otherwise, which in 8 bits moves an answer by some hundredths.
bool rows_are_independent(const Engine& engine, int64_t rows) {
  constexpr double kSameKernels = 1e-3;
  constexpr double kOtherKernels = 0.1;
  constexpr uint64_t kNeighbours = 4;
  std::vector<TensorInfo> infos = engine.inputs();
  for (TensorInfo& info : infos) info.shape[0].opt = rows;
  Context context = engine.context();
  const TensorMap own = sample_inputs(infos, 0);
  const TensorMap alone = context.run(own);
  std::vector<TensorMap> usual;
  for (uint64_t seed = 1; seed <= kNeighbours; ++seed) {
    const TensorMap other = sample_inputs(infos, seed);
    const std::vector<TensorMap> found = {run_joined(context, {&own, &other})[0],
                                          run_joined(context, {&other, &own})[1]};
    if (usual.empty()) usual = found;
    for (const auto& [name, expected] : alone) {
      for (size_t place = 0; place < found.size(); ++place) {
        const Tensor& output = found[place].at(name);
        if (!agree(output, usual[place].at(name), kSameKernels) ||
            !agree(output, expected, kOtherKernels)) {
          return false;
        }
      }
    }
  }
  return true;
}

}  // namespace

Batching find_batching(const Engine& engine, int64_t max_batch) {
  if (std::string obstacle = find_obstacle(engine); !obstacle.empty()) return {.why_not = obstacle};
  Batching batching{.most = max_batch};
  for (const TensorInfo& input : engine.inputs()) {
    batching.least = std::max(batching.least, input.shape[0].min);
    batching.most = std::min(batching.most, input.shape[0].max.value_or(max_batch));
  }
  if (2 * batching.least > batching.most) return {.why_not = "no two fit in a batch"};
  try {
    if (rows_are_independent(engine, batching.least)) return batching;
    return {.why_not = "in a trial, one request changed another's answer"};
  } catch (const Error& error) {
    if (error.code() == ErrorCode::device) throw;
    return {.why_not = fmt::format("a trial failed: {}", error.what())};
  }
}

int64_t rows_of(const TensorMap& inputs) {
  int64_t rows = 0;
  for (const auto& [name, tensor] : inputs) {
    if (tensor.shape().empty() || tensor.size() == 0 || tensor.dtype() == DType::string) return 0;
    if (rows != 0 && rows != tensor.shape()[0]) return 0;
    rows = tensor.shape()[0];
  }
  return rows;
}

bool can_join(const TensorMap& a, const TensorMap& b) {
  return std::ranges::equal(a, b, [](const auto& x, const auto& y) {
    const auto& left = x.second.shape();
    const auto& right = y.second.shape();
    return x.first == y.first && x.second.dtype() == y.second.dtype() &&
           std::equal(left.begin() + 1, left.end(), right.begin() + 1, right.end());
  });
}

std::vector<TensorMap> run_joined(Context& context, const std::vector<const TensorMap*>& requests) {
  if (requests.size() == 1) return {context.run(*requests[0])};
  int64_t total = 0;
  for (const TensorMap* request : requests) total += rows_of(*request);
  TensorMap inputs;
  for (const auto& [name, first] : *requests[0]) {
    const Tensor whole(first.dtype(), with_rows(first.shape(), total));
    for (char* next = whole.data<char>(); const TensorMap* request : requests)
      next = std::copy_n(request->at(name).data<char>(), request->at(name).byte_size(), next);
    inputs.emplace(name, whole);
  }
  std::vector<TensorMap> results(requests.size());
  for (const auto& [name, whole] : context.run(inputs)) {
    if (whole.shape().empty() || whole.shape()[0] != total) {
      throw Error(ErrorCode::unsupported,
                  fmt::format("output '{}' does not have a row for each of the inputs'", name));
    }
    const auto owner = std::make_shared<Tensor>(whole);
    char* next = whole.data<char>();
    for (size_t i = 0; i < requests.size(); ++i) {
      const Tensor part = Tensor::view(next, whole.dtype(),
                                       with_rows(whole.shape(), rows_of(*requests[i])), {}, owner);
      next += part.byte_size();
      results[i].emplace(name, part);
    }
  }
  return results;
}

}  // namespace tempra::server
