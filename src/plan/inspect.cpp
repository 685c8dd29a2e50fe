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

Json describe_constraints(const Plan& plan) {
  constexpr int kMostDepth = 8;
  auto shallow = [](int depth, Json::parse_event_t, Json&) { return depth < kMostDepth; };
  Json json = Json::parse(plan.constraints, shallow, false);
  return json.is_object() ? json : Json::object();
}

Json describe_profiles(const ir::Graph& graph) {
  Json all = Json::array();
  for (int profile = 0; profile < graph.symbols->profile_count(); ++profile) {
    ir::Symbols symbols = graph.symbols->in_profile(profile);
    Json& inputs = all.emplace_back(Json::object());
    for (size_t i = 0; i < graph.inputs.size(); ++i) {
      Json range = {{"min", Json::array()}, {"opt", Json::array()}, {"max", Json::array()}};
      for (const Dim& dim : symbols.adopt(graph.shape(graph.inputs[i]))) {
        range["min"].push_back(dim.lower());
        range["opt"].push_back(dim.evaluate(symbols.typical()));
        range["max"].push_back(dim.upper() < Dim::kUnbounded ? Json(dim.upper()) : Json());
      }
      inputs[graph.input_names[i]] = std::move(range);
    }
  }
  return all;
}

Json describe_points(const ir::Graph& graph, const Plan& plan) {
  Json all = Json::array();
  for (int index = 0; index < std::ssize(plan.points); ++index) {
    const Point& point = plan.points[index];
    Json shapes = Json::object();
    for (size_t i = 0; i < graph.inputs.size(); ++i) {
      shapes[graph.input_names[i]] =
          evaluate(graph.shape(graph.inputs[i]), point.symbols.typical());
    }
    std::map<std::string, int> tactics;
    for (const Step* layer : plan.layers(index)) ++tactics[plan.kernels[layer->kernel].tactic];
    all.push_back({{"profile", point.profile}, {"shapes", shapes}, {"tactics", tactics}});
  }
  return all;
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
                 {"profiles", describe_profiles(model.graph)},
                 {"points", describe_points(model.graph, plan)},
                 {"plans", Json::array()},
                 {"layers", Json::array()}};
  for (const auto& other : plans) {
    const Fingerprint& target = other->target;
    report["plans"].push_back({{"kind", target.device.kind},
                               {"name", target.name},
                               {"architecture", target.architecture},
                               {"libraries", target.libraries},
                               {"constraints", describe_constraints(*other)}});
  }
  for (const Step* layer : plan.layers(0))
    report["layers"].push_back(describe(*layer, plan, device));
  // JSON holds only Unicode, so other bytes in a name become U+FFFD.
  return report.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace tempra::plan
