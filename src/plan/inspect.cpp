#include <set>

#include <nlohmann/json.hpp>

#include "plan/file.h"
#include "plan/flow.h"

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
    all.push_back({{"name", tensor.name},
                   {"dtype", dtype_name(tensor.dtype)},
                   {"shape", tensor.ranked ? shape : Json()}});
    if (tensor.sequence) all.back()["sequence"] = true;
    if (tensor.optional) all.back()["optional"] = true;
  }
  return all;
}

/// What a layer that runs on the host has copied in each run, at the sizes that it was tuned at.
Json describe_copies(const Step& step, const Plan& plan, const Device& device) {
  Json all = Json::array();
  auto add = [&](ValueId value, const std::string& from, const std::string& to) {
    all.push_back({{"from", from}, {"to", to}, {"bytes", typical_bytes(plan, value)}});
  };
  for (ValueId input : step.inputs) {
    if (step.kind == Step::Kind::call || plan.values[input].weight < 0)
      add(input, device.id(), "cpu");
  }
  for (ValueId output : step.outputs) add(output, "cpu", device.id());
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
  return {{"name", layer.name},
          {"nodes", layer.nodes},
          {"device", kernel.on_host ? "cpu" : device.id()},
          {"precision", kernel.precision},
          {"tactic", kernel.tactic},
          {"candidates", std::move(candidates)}};
}

/// A call has one way to run, which nothing times.
Json describe_call(const Step& call, const Plan& plan, const Device& device) {
  bool text = call.callee.find('.') == std::string::npos && call.callee != "count_grams";
  DType dtype = call.outputs.empty() ? DType::float32 : plan.values[call.outputs[0]].type.dtype;
  return {{"name", call.name},
          {"nodes", call.nodes},
          {"device", call.on_host ? "cpu" : device.id()},
          {"precision", text ? "string" : precision_name(dtype)},
          {"tactic", tactic_of_call(call)},
          {"candidates", Json::array()}};
}

/// One of the builder's notes. A file may hold anything there.
Json read_object(const std::string& text) {
  constexpr int kMostDepth = 8;
  auto shallow = [](int depth, Json::parse_event_t, Json&) { return depth < kMostDepth; };
  Json json = Json::parse(text, shallow, false);
  return json.is_object() ? json : Json::object();
}

Json describe_precision(const Model& model) {
  Json origin = read_object(model.origin);
  auto named = [](const Json& name) { return name.is_string() && name != "" ? name : Json(); };
  Json json = {{"requested", named(origin.value("requested", origin["precision"]))},
               {"base", named(origin["precision"])},
               {"kept", Json::array()}};
  if (origin["error"].is_number() && origin["tolerance"].is_number())
    json.update({{"tolerance", origin.at("tolerance")}, {"error", origin.at("error")}});
  for (Json kept : origin["kept"]) {
    if (kept.is_object() && kept["name"].is_string() && kept["precision"].is_string() &&
        kept["reason"].is_string()) {
      json["kept"].push_back(std::move(kept));
    }
  }
  return json;
}

/// The places of the graph's inputs that are the model's own tensors of numbers.
std::vector<size_t> plain_inputs(const Model& model) {
  std::vector<size_t> places;
  size_t next = 0;
  for (const ir::Port& port : model.ports.inputs) {
    if (port.form == ir::Port::Form::tensor && port.dtype != DType::string) places.push_back(next);
    next += port.parts;
  }
  while (next < model.graph.inputs.size()) places.push_back(next++);
  return places;
}

Json describe_profiles(const Model& model) {
  const ir::Graph& graph = model.graph;
  Json all = Json::array();
  for (int profile = 0; profile < graph.symbols->profile_count(); ++profile) {
    ir::Symbols symbols = graph.symbols->in_profile(profile);
    Json& inputs = all.emplace_back(Json::object());
    for (size_t i : plain_inputs(model)) {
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

Json describe_points(const Model& model, const Plan& plan) {
  const ir::Graph& graph = model.graph;
  Json all = Json::array();
  for (int index = 0; index < std::ssize(plan.points); ++index) {
    const Point& point = plan.points[index];
    Json shapes = Json::object();
    for (size_t i : plain_inputs(model)) {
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
                 {"precision", describe_precision(model)},
                 {"memory", {{"weights", plan.weight_bytes}, {"arena", plan.arena_bytes}}},
                 {"profiles", describe_profiles(model)},
                 {"points", describe_points(model, plan)},
                 {"batch_reductions", find_batch_reductions(model.graph)},
                 {"plans", Json::array()},
                 {"layers", Json::array()}};
  if (auto total = plan.total_bytes()) {
    report["memory"].update({{"buffers", *plan.buffer_bytes}, {"total", *total}});
  }
  for (const auto& other : plans) {
    const Fingerprint& target = other->target;
    report["plans"].push_back({{"kind", target.device.kind},
                               {"name", target.name},
                               {"architecture", target.architecture},
                               {"libraries", target.libraries},
                               {"id", target.device.id()},
                               {"compute_units", target.compute_units},
                               {"hardware_compatible", target.portable},
                               {"constraints", read_object(other->constraints)}});
  }
  std::map<std::string, Json> reasons;
  for (const Json& kept : report["precision"]["kept"]) reasons[kept["name"]] = kept["reason"];
  std::set<std::string> names;
  for (const Step* layer : plan.layers(0)) names.insert(layer->name);
  for (const Flow& flow : trace_flow(plan)) {
    const Step& step = *flow.step;
    bool calls = step.kind == Step::Kind::call;
    Json layer = calls ? describe_call(step, plan, device) : describe(step, plan, device);
    layer.update(
        {{"reads", flow.reads}, {"results", Json::array()}, {"live_bytes", flow.live_bytes}});
    for (ValueId output : step.outputs) {
      layer["results"].push_back({{"dtype", dtype_name(plan.values[output].type.dtype)},
                                  {"shape", typical_shape(plan, output)}});
    }
    bool on_host = calls ? step.on_host : plan.kernels[step.kernel].on_host;
    if (on_host && !device.is_host()) layer["copies"] = describe_copies(step, plan, device);
    for (const std::string& node : step.nodes) {
      bool is_own = node == step.name || !names.contains(node);  // Views carry names onwards.
      if (is_own && reasons.contains(node) && !layer.contains("kept"))
        layer["kept"] = reasons[node];
    }
    report["layers"].push_back(std::move(layer));
  }
  // JSON holds only Unicode, so other bytes in a name become U+FFFD.
  return report.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace tempra::plan
