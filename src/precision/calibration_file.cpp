// A calibration in JSON. docs/precision.md has the format.
#include <cmath>

#include "base/dtype.h"
#include "base/error.h"
#include "base/file.h"
#include "base/log.h"
#include "builder/json_file.h"
#include "precision/calibration.h"
#include "reference/elements.h"

namespace tempra::precision {
namespace {

using builder::Json;
using builder::JsonFile;

constexpr uint64_t kVersion = 1;

/// Names that hold at any shapes: the ONNX node, the operator, and a number among those alike.
std::map<ir::ValueId, Json> name_values(const ir::Graph& graph) {
  std::map<ir::ValueId, Json> names;
  std::map<std::string, int> counts;
  for (ir::ValueId value : find_measured(graph)) {
    const ir::Node* node = graph.producer(value);
    std::string name =
        node == nullptr
            ? graph.input_names[std::ranges::find(graph.inputs, value) - graph.inputs.begin()] +
                  " input"
            : fmt::format("{} {}", node->origins.empty() ? "" : node->origins[0], node->name());
    names[value] = fmt::format("{} {}", name, counts[builder::to_text(name)]++);
  }
  return names;
}

double norm_of_weights(const ir::Graph& graph, const ir::Node& product) {
  constexpr int64_t kChunk = 1 << 14;
  const Tensor& weights = *graph.constant(product.inputs[1]);
  double sum = 0;
  for (int64_t at = 0; at < weights.size(); at += kChunk) {
    for (double x :
         reference::load_range<double>(weights, at, std::min(kChunk, weights.size() - at)))
      sum += x * x;
  }
  return std::sqrt(sum);
}

double read_size(const JsonFile& file, const Json& value) {
  file.expect(value.is_number() && value >= 0 && std::isfinite(value.get<float>()), value,
              "a number that is not negative");
  return value;
}

std::vector<float> read_sizes(const JsonFile& file, const Json& list, int64_t count) {
  file.expect(list.is_array() && std::ssize(list) == count, list,
              fmt::format("a list of {} numbers", count));
  std::vector<float> sizes;
  for (const Json& value : list) sizes.push_back(static_cast<float>(read_size(file, value)));
  return sizes;
}

}  // namespace

void save_calibration(const Calibration& calibration, const ir::Graph& graph,
                      const std::filesystem::path& path) {
  std::map<ir::ValueId, Json> names = name_values(graph);
  std::string text = join(calibration.largest, ",\n", [&](const auto& entry) {
    auto [value, largest] = entry;
    Json json = {{"name", names.at(value)}, {"largest", largest}};
    auto operand = calibration.operands.find(graph.values[value].node);
    if (operand != calibration.operands.end()) {
      json["weights_norm"] = norm_of_weights(graph, graph.nodes[operand->first]);
      json["operand"] = {{"negative", operand->second.negative},
                         {"largest", operand->second.largest},
                         {"mean_square", operand->second.mean_square}};
    }
    return builder::to_text(json);
  });
  AtomicFile file(path);
  file.write(
      fmt::format("{{\"calibration_version\": {}, \"values\": [\n{}\n]}}\n", kVersion, text));
  file.commit();
}

Calibration load_calibration(const ir::Graph& graph, const std::filesystem::path& path) {
  JsonFile file(quote(path.string()), MappedFile::open(path)->bytes());
  file.expect(file.root().is_object(), file.root(), "a calibration that a build has saved");
  const Json& version = file.required(file.root(), "calibration_version");
  file.expect(version == kVersion, version, "version 1; a later one needs a later Tempra");
  const Json& values = file.required(file.root(), "values");
  file.expect(values.is_array(), values, "a list");
  std::map<std::string, const Json*> entries;
  for (const Json& entry : values) {
    file.expect(entry.is_object(), entry, "an object");
    entries[builder::to_text(file.required(entry, "name"))] = &entry;
  }
  auto refuse = [&](const std::string& cause) {
    fail(ErrorCode::invalid_argument, "the calibration {} is of another model: {}",
         quote(path.string()), cause);
  };

  Calibration calibration;
  std::map<ir::ValueId, Json> names = name_values(graph);
  for (const auto& [value, name] : names) {
    auto found = entries.find(builder::to_text(name));
    if (found != entries.end())
      calibration.largest[value] = read_size(file, file.required(*found->second, "largest"));
  }
  for (ir::NodeId id : find_products(graph)) {
    const ir::Node& node = graph.nodes[id];
    std::string name = builder::to_text(names.at(node.output()));
    if (!entries.contains(name) || !entries[name]->contains("operand")) refuse("it lacks " + name);
    double norm = read_size(file, file.required(*entries[name], "weights_norm"));
    if (std::fabs(norm_of_weights(graph, node) - norm) > 1e-5 * norm)
      refuse("it was made with other weights in " + name);
    const Json& operand = entries[name]->at("operand");
    file.expect(operand.is_object(), operand, "an object");
    int64_t channels = graph.constant(node.inputs[1])->shape()[node.op == ir::Op::conv ? 1 : 0];
    calibration.operands[id] = {read_sizes(file, file.required(operand, "largest"), channels),
                                read_sizes(file, file.required(operand, "mean_square"), channels),
                                file.flag(operand, "negative")};
  }
  // Other shapes may leave a few nodes that these had simplified away.
  size_t lacking = names.size() - calibration.largest.size();
  std::string lack = fmt::format("it lacks {} of the model's {} values", lacking, names.size());
  if (lacking * 2 > names.size()) refuse(lack);
  if (lacking > 0)
    log_line(Severity::warning, "the calibration {} fits in part: {}", quote(path.string()), lack);
  return calibration;
}

}  // namespace tempra::precision
