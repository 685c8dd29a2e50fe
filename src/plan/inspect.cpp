#include <nlohmann/json.hpp>

#include "plan/file.h"
#include "plan/plan.h"

namespace tempra::plan {
namespace {

using Json = nlohmann::ordered_json;

template <typename T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

Json describe(const std::vector<TensorInfo>& tensors) {
  Json all = Json::array();
  for (const TensorInfo& tensor : tensors) {
    Json shape = Json::array();
    for (const DimInfo& dim : tensor.shape) {
      shape.push_back(dim.max == dim.min
                          ? Json(dim.min)
                          : Json{{"name", dim.name}, {"min", dim.min}, {"max", or_null(dim.max)}});
    }
    all.push_back({{"name", tensor.name}, {"dtype", dtype_name(tensor.dtype)}, {"shape", shape}});
  }
  return all;
}

Json describe(const Step& layer, const Plan& plan, const Device& device) {
  const Kernel& kernel = plan.kernels[layer.kernel];
  Json candidates = Json::array();
  for (const Candidate& candidate : kernel.candidates) {
    candidates.push_back(
        {{"tactic", candidate.tactic},
         {"time_us", or_null(candidate.time_us)},
         {"workspace", candidate.workspace},
         {"rejected", candidate.rejected.empty() ? Json() : Json(candidate.rejected)}});
  }
  return {{"name", layer.name},      {"nodes", layer.nodes},
          {"device", device.id()},   {"precision", kernel.precision},
          {"tactic", kernel.tactic}, {"candidates", std::move(candidates)}};
}

}  // namespace

std::string inspect(const Model& model, const std::vector<std::shared_ptr<const Plan>>& plans,
                    const Device& device) {
  const Plan& plan = *plans.at(0);
  Json report = {{"format_version", kFormatVersion},
                 {"device", device.id()},
                 {"inputs", describe(model.inputs())},
                 {"outputs", describe(model.outputs())},
                 {"memory", {{"weights", plan.weight_bytes}, {"arena", plan.arena_bytes}}},
                 {"plans", Json::array()},
                 {"layers", Json::array()}};
  for (const auto& other : plans) {
    const Fingerprint& target = other->target;
    report["plans"].push_back({{"kind", target.device.kind},
                               {"name", target.name},
                               {"architecture", target.architecture},
                               {"libraries", target.libraries}});
  }
  for (const Step* layer : plan.layers())
    report["layers"].push_back(describe(*layer, plan, device));
  // JSON holds only Unicode, so other bytes in a name become U+FFFD.
  return report.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace tempra::plan
