#include "reports.h"

#include <fmt/core.h>
#include <sys/resource.h>

#include "json.h"
#include "text.h"

namespace tempra::cli {
namespace {

std::string text_of(const Json& value) {
  return value.is_string() ? value.get<std::string>() : value.dump();
}

/// A dimension is a number, a name, or a name with its range.
std::string describe_dim(const Json& dim) {
  if (!dim.is_object()) return text_of(dim);
  const Json max = dim.value("max", Json());
  if (dim.at("min") == max) return text_of(max);
  const std::string name = dim.value("name", "");
  if (name.empty()) return "?";
  return max.is_null() ? name : fmt::format("{}={}..{}", name, dim.at("min").dump(), max.dump());
}

std::string describe_tensor(const Json& tensor) {
  std::string dims;
  for (const Json& dim : tensor.at("shape")) dims += (dims.empty() ? "" : ", ") + describe_dim(dim);
  return fmt::format("{}: {}{}{}[{}]", text_of(tensor.at("name")),
                     tensor.contains("optional") ? "optional " : "",
                     tensor.contains("sequence") ? "sequence of " : "", text_of(tensor.at("dtype")),
                     tensor.at("shape").is_null() ? "..." : dims);
}

std::string describe_memory(const Json& memory) {
  return fmt::format(
      "{} of weights, {} of arena{}", format_bytes(memory.at("weights")),
      format_bytes(memory.at("arena")),
      memory.contains("total") ? ", at most " + format_bytes(memory.at("total")) + " in all" : "");
}

std::string tuned_time(const Json& layer) {
  for (const Json& candidate : layer.at("candidates")) {
    const Json time = candidate.value("time_us", Json());
    if (candidate.at("tactic") == layer.at("tactic") && time.is_number() && time > 0) {
      return fmt::format("{:7.1f}", time.get<double>());
    }
  }
  return "      -";
}

std::string describe_plan(const Json& plan) {
  std::string libraries = text_of(plan.at("libraries"));
  while (libraries.ends_with('\n')) libraries.pop_back();
  for (size_t at = 0; (at = libraries.find('\n')) != libraries.npos;)
    libraries.replace(at, 1, ", ");
  return fmt::format("{}, {} ({}{}{})", text_of(plan.at("kind")), text_of(plan.at("name")),
                     text_of(plan.at("architecture")), libraries.empty() ? "" : "; ", libraries);
}

void print_candidates(const Json& layers) {
  for (const Json& layer : layers) {
    Table table = {{"  time_us", "workspace", "tactic", "outcome"}};
    for (const Json& candidate : layer.at("candidates")) {
      const Json& time = candidate.at("time_us");
      const Json& rejected = candidate.at("rejected");
      const bool chosen = candidate.at("tactic") == layer.at("tactic");
      table.push_back({time.is_null() ? "        -" : fmt::format("{:9.1f}", time.get<double>()),
                       format_bytes(candidate.at("workspace")), text_of(candidate.at("tactic")),
                       chosen               ? "chosen"
                       : rejected.is_null() ? ""
                                            : text_of(rejected)});
    }
    fmt::print("\n{}\n", printable(text_of(layer.at("name"))));
    print_table(table);
  }
}

/// What `auto` reached, and the nodes that are wider than was asked for.
void print_precision(const Json& precision) {
  if (precision.contains("error")) {
    fmt::print("\nThe error on the samples held back is {:.2e}, within {:g}.\n",
               precision.at("error").get<double>(), precision.at("tolerance").get<double>());
  }
  if (precision.at("kept").empty()) return;
  Table table = {{"kept in", "node", "because"}};
  for (const Json& kept : precision.at("kept")) {
    table.push_back(
        {text_of(kept.at("precision")), text_of(kept.at("name")), text_of(kept.at("reason"))});
  }
  fmt::print("\n");
  print_table(table);
}

uint64_t peak_resident_bytes() {
  rusage usage = {};
  getrusage(RUSAGE_SELF, &usage);
  return static_cast<uint64_t>(usage.ru_maxrss) * 1024;
}

}  // namespace

void print_profile(const std::vector<LayerTime>& layers) {
  double total = 0;
  for (const LayerTime& layer : layers) total += layer.time_us;
  Table table = {{"  time_us", " share", "tactic", "layer"}};
  for (const LayerTime& layer : layers) {
    table.push_back({fmt::format("{:9.1f}", layer.time_us),
                     fmt::format("{:5.1f}%", total > 0 ? 100 * layer.time_us / total : 0),
                     layer.tactic, layer.name});
  }
  fmt::print("\n");
  print_table(table);
}

void print_inspection(const std::string& inspection, const Arguments& arguments) {
  const Json engine = Json::parse(inspection);
  if (arguments.json) return print_json(engine);
  Table summary = {{"device", text_of(engine.at("device"))}};
  for (const Json& input : engine.at("inputs"))
    summary.push_back({"input", describe_tensor(input)});
  for (const Json& output : engine.at("outputs")) {
    summary.push_back({"output", describe_tensor(output)});
  }
  summary.push_back({"memory", describe_memory(engine.at("memory"))});
  for (const Json& plan : engine.at("plans")) summary.push_back({"plan", describe_plan(plan)});
  summary.push_back({"layers", std::to_string(engine.at("layers").size())});
  print_table(summary);
  if (arguments.candidates) return print_candidates(engine.at("layers"));

  Table layers = {{"time_us", "device", "precision", "nodes", "candidates", "tactic", "layer"}};
  for (const Json& layer : engine.at("layers")) {
    const auto add_copies = [&](const char* end) {
      for (const Json& copy : layer.value("copies", Json::array())) {
        if (copy.at(end) != "cpu") continue;
        layers.push_back({"", "", "", "", "", "copy",
                          fmt::format("{} from {} to {}", format_bytes(copy.at("bytes")),
                                      text_of(copy.at("from")), text_of(copy.at("to")))});
      }
    };
    add_copies("to");
    layers.push_back({tuned_time(layer), text_of(layer.at("device")),
                      text_of(layer.at("precision")), std::to_string(layer.at("nodes").size()),
                      std::to_string(layer.at("candidates").size()), text_of(layer.at("tactic")),
                      text_of(layer.at("name"))});
    add_copies("from");
  }
  fmt::print("\n");
  print_table(layers);
  print_precision(engine.at("precision"));
}

void print_build(const Engine& engine, const std::string& path, double seconds) {
  const Json inspection = Json::parse(engine.inspect());
  const size_t layers = inspection.at("layers").size();
  fmt::print("Built {} for {} in {:.1f} s: {} layer{}, {}\n", printable(path), engine.device().id(),
             seconds, layers, layers == 1 ? "" : "s", describe_memory(inspection.at("memory")));
  print_precision(inspection.at("precision"));
}

void print_benchmark(const Engine& engine, const Benchmark& benchmark, const Arguments& arguments) {
  Json memory = Json::parse(engine.inspect()).at("memory");
  memory["host_peak"] = peak_resident_bytes();
  const Json latency = {{"min", benchmark.percentile(0)},   {"p50", benchmark.percentile(50)},
                        {"p90", benchmark.percentile(90)},  {"p99", benchmark.percentile(99)},
                        {"max", benchmark.percentile(100)}, {"mean", benchmark.mean()}};
  const double throughput = 1000 / benchmark.mean();

  if (arguments.json) {
    Json report = {{"device", engine.device().id()},        {"inputs", Json::object()},
                   {"runs", benchmark.latencies_ms.size()}, {"latency_ms", latency},
                   {"runs_per_second", throughput},         {"memory", memory}};
    for (const auto& [name, tensor] : benchmark.inputs) report["inputs"][name] = tensor.shape();
    if (arguments.profile) report["layers"] = Json::array();
    for (const LayerTime& layer : benchmark.layers) {
      report["layers"].push_back(
          {{"name", layer.name}, {"tactic", layer.tactic}, {"time_us", layer.time_us}});
    }
    return print_json(report);
  }

  Table table = {{"device", engine.device().id()}};
  for (const auto& [name, tensor] : benchmark.inputs) {
    table.push_back({"input", name + ": " + format_shape(tensor.shape())});
  }
  std::string latencies;
  for (const auto& [name, value] : latency.items()) {
    latencies += fmt::format("{} {:.3f}  ", name, value.get<double>());
  }
  table.push_back({"latency, ms", latencies});
  table.push_back({"throughput", fmt::format("{:.1f} runs/s over {} runs", throughput,
                                             benchmark.latencies_ms.size())});
  table.push_back({"memory", fmt::format("{}; the process peaked at {}", describe_memory(memory),
                                         format_bytes(memory.at("host_peak")))});
  print_table(table);
  if (arguments.profile) print_profile(benchmark.layers);
}

}  // namespace tempra::cli
