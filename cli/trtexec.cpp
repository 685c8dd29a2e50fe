#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <set>

#include "commands.h"
#include "files.h"
#include "json.h"
#include "reports.h"
#include "server/elements.h"
#include "text.h"
#include "trtexec_timing.h"
#include "tuning.h"

namespace tempra::cli {
namespace {

using Flags = TrtexecFlags;
using Inputs = std::vector<TensorInfo>;

constexpr double kToleranceOfBest = 5e-2;

void warn(std::string_view text) { fmt::print(stderr, "tempra: warning: {}\n", text); }

/// By the inputs' own names. A name in full comes before a pattern.
template <typename T>
std::map<std::string, T> by_input(std::string_view flag, const std::map<std::string, T>& given,
                                  const Inputs& inputs) {
  std::map<std::string, T> all;
  for (const auto& [pattern, value] : given) {
    const size_t star = pattern.find('*');
    bool used = false;
    std::string names;
    for (const TensorInfo& input : inputs) {
      const std::string& name = input.name;
      names += fmt::format("{}'{}'", names.empty() ? "" : ", ", name);
      if (name == pattern) {
        all.insert_or_assign(name, value);
      } else if (star != pattern.npos && name.size() + 1 >= pattern.size() &&
                 name.starts_with(pattern.substr(0, star)) &&
                 name.ends_with(pattern.substr(star + 1))) {
        all.emplace(name, value);
      } else {
        continue;
      }
      used = true;
    }
    if (!used) throw UsageError(fmt::format("{}: '{}' is none of {}", flag, pattern, names));
  }
  return all;
}

/// At --shapes, or else at --optShapes or the sizes that were tuned at. Seeded, or from
/// --loadInputs.
TensorMap make_inputs(const Flags& flags, Inputs inputs, uint64_t seed) {
  const bool own = !flags.shapes.empty();
  const auto shapes =
      by_input(own ? "--shapes" : "--optShapes", own ? flags.shapes : flags.opt_shapes, inputs);
  std::map<std::string, int64_t> sizes;
  for (TensorInfo& input : inputs) {
    if (!shapes.contains(input.name)) continue;
    const std::vector<int64_t>& shape = shapes.at(input.name);
    input.shape.resize(shape.size());  // The run says what is wrong with another rank.
    for (size_t i = 0; i < shape.size(); ++i)
      sizes[input.shape[i].name] = input.shape[i].opt = shape[i];
  }
  for (TensorInfo& input : inputs) {
    for (DimInfo& dim : input.shape) {
      if (!shapes.contains(input.name) && !dim.name.empty() && sizes.contains(dim.name))
        dim.opt = sizes[dim.name];
    }
  }
  TensorMap tensors = sample_inputs(inputs, seed);
  for (const auto& [name, path] : by_input("--loadInputs", flags.input_files, inputs)) {
    const auto found = tensors.find(name);
    if (found == tensors.end() || found->second.kind() != Tensor::Kind::array ||
        found->second.dtype() == DType::string) {
      throw UsageError(fmt::format("--loadInputs: '{}' is not a plain tensor of numbers", name));
    }
    const Tensor& tensor = found->second;
    const std::string bytes = read_file(path);
    if (bytes.size() != tensor.byte_size()) {
      throw std::runtime_error(fmt::format(
          "--loadInputs: '{}' has {} bytes, and input '{}' takes {} as raw {} of shape {}", path,
          bytes.size(), name, tensor.byte_size(), dtype_name(tensor.dtype()),
          format_shape(tensor.shape())));
    }
    std::ranges::copy(bytes, tensor.data<char>());
  }
  return tensors;
}

/// What the flags' meaning depends on.
struct Survey {
  explicit Survey(const Flags& flags) {
    set_log_callback([](LogLevel, std::string_view) {});  // The real build says it all again.
    const std::shared_ptr<void> restore(nullptr, [](void*) { set_log_callback({}); });
    BuildOptions options;
    options.device = "cpu";
    options.effort = 0;
    options.shapes = named_ranges(flags);
    const Engine engine = build(flags.onnx, options);
    inputs = engine.inputs();
    const Json report = Json::parse(engine.inspect());
    for (const Json& layer : report.at("layers")) precisions.insert(layer.at("precision"));
  }

  /// With patterns for names, until `by_input` has been through them.
  static std::map<std::string, ShapeRange> ranges(const Flags& flags) {
    std::map<std::string, ShapeRange> all;
    for (const auto& [name, opt] : flags.opt_shapes.empty() ? flags.shapes : flags.opt_shapes) {
      const bool ranged = !flags.min_shapes.empty();
      all[name] = {ranged ? flags.min_shapes.at(name) : opt, opt,
                   ranged ? flags.max_shapes.at(name) : opt};
    }
    return all;
  }

  static std::map<std::string, ShapeRange> named_ranges(const Flags& flags) {
    auto all = ranges(flags);
    std::erase_if(all, [](const auto& it) { return it.first.find('*') != it.first.npos; });
    return all;
  }

  bool has(std::initializer_list<const char*> any) const {
    return std::ranges::any_of(any, [&](const char* name) { return precisions.contains(name); });
  }

  Inputs inputs;
  std::set<std::string> precisions;
};

std::string choose_precision(const Flags& flags, const Survey& model) {
  if (flags.best || (flags.int8 && flags.fp8)) return model.has({"int8", "fp8"}) ? "fp16" : "auto";
  if (flags.int8 || flags.fp8) return flags.int8 ? "int8" : "fp8";
  if (flags.fp16 || flags.bf16) return flags.fp16 ? "fp16" : "bf16";
  return flags.no_tf32 || model.has({"fp16", "bf16", "fp64"}) ? "" : "tf32";
}

void add_graph_options(const Flags& flags, BuildOptions& options) {
  const Survey model(flags);
  options.shapes = by_input("--optShapes", Survey::ranges(flags), model.inputs);
  options.precision = choose_precision(flags, model);
  const bool automatic = options.precision == "auto";
  if (automatic) options.tolerance = kToleranceOfBest;
  if (!(automatic || flags.int8 || flags.fp8) || model.has({"int8", "fp8"})) return;
  warn(
      fmt::format("calibrating on {}, which serves for timing; for real inputs, use `tempra build "
                  "--calibration`",
                  flags.input_files.empty() ? "random values" : "--loadInputs alone"));
  for (uint64_t seed = 0; seed < 4; ++seed)
    options.samples.push_back(make_inputs(flags, model.inputs, seed));
}

Engine open(const Flags& flags) {
  BuildOptions options;
  options.device = flags.device;
  options.timing_cache = flags.timing_cache;
  options.effort = flags.effort;
  options.tactic_sources = flags.tactic_sources;
  options.workspace = flags.workspace;
  const bool builds = !flags.onnx.empty();
  if (builds && is_engine_file(flags.onnx))
    throw UsageError(fmt::format("--onnx: '{}' is an engine; give it to --loadEngine", flags.onnx));
  if (builds) {
    add_graph_options(flags, options);
  } else if (flags.fp16 || flags.bf16 || flags.int8 || flags.fp8 || flags.best || flags.no_tf32 ||
             !flags.min_shapes.empty()) {
    warn("an engine's precision and ranges are fixed, so the flags for those change nothing");
  }
  const auto start = std::chrono::steady_clock::now();
  Tuning tuning(std::move(options));
  Engine engine =
      builds ? build(flags.onnx, tuning.options()) : load(flags.load_engine, tuning.options());
  tuning.finish();
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  fmt::print("[I] Engine {} in {:g} sec, on {}\n", builds ? "built" : "loaded", elapsed.count(),
             engine.device().id());
  return engine;
}

void print_output(const std::string& name, const Tensor& tensor) {
  for (size_t i = 0; i < tensor.items().size(); ++i)
    print_output(fmt::format("{}/{}", name, i), tensor.items()[i]);
  if (tensor.kind() != Tensor::Kind::array) return;
  fmt::print("[I] {}: ({})\n[I]", printable(name), format_shape(tensor.shape()));
  for (int64_t i = 0; i < tensor.size(); ++i) {
    fmt::print(" {}", tensor.dtype() == DType::string ? printable(tensor.data<std::string>()[i])
                                                      : server::text_at(tensor, i));
  }
  fmt::print("\n");
}

void report_profile(const Engine& engine, const TensorMap& inputs, const Flags& flags) {
  const int runs = std::max(flags.iterations, 1);
  Context context = engine.context();
  std::vector<LayerTime> layers = context.profile(inputs);  // This one warms up.
  std::vector<Benchmark> samples(layers.size());
  for (int run = 0; run < runs; ++run) {
    const std::vector<LayerTime> found = context.profile(inputs);
    for (size_t i = 0; i < layers.size(); ++i)
      samples[i].latencies_ms.push_back(found.at(i).time_us / 1e3);
  }
  double total = 0;
  for (size_t i = 0; i < layers.size(); ++i) {
    std::ranges::sort(samples[i].latencies_ms);
    layers[i].time_us = 1e3 * samples[i].mean();
    total += samples[i].mean();
  }
  if (flags.dump_profile) {
    fmt::print("[I] === Profile ({} iterations) ===\n", runs);
    print_profile(layers);
  }
  if (flags.export_profile.empty()) return;
  Json report = Json::array({{{"count", runs}}});
  for (size_t i = 0; i < layers.size(); ++i) {
    const double mean = samples[i].mean();
    report.push_back({{"name", layers[i].name},
                      {"timeMs", mean * runs},
                      {"averageMs", mean},
                      {"medianMs", samples[i].percentile(50)},
                      {"percentage", total > 0 ? 100 * mean / total : 0}});
  }
  write_file(flags.export_profile, report.dump(2, ' ', false, Json::error_handler_t::replace));
}

void check_outputs(const Flags& flags) {
  Arguments files;
  files.model = flags.onnx + flags.load_engine;
  files.timing_cache = flags.timing_cache;
  for (const auto& [name, path] : flags.input_files) files.inputs.push_back("=" + path);
  if (!flags.save_engine.empty()) check_output(files, "--saveEngine", flags.save_engine, true);
  if (flags.export_profile.empty()) return;
  check_output(files, "--exportProfile", flags.export_profile);
  if (is_same_file(flags.export_profile, flags.save_engine))
    throw UsageError("--exportProfile and --saveEngine name the same file");
}

void execute(const Flags& flags) {
  check_outputs(flags);
  if (flags.verbose) set_setting("log_level", "debug");
  if (flags.spin_wait) set_setting("cuda_schedule", "spin");
  const Engine engine = open(flags);
  if (!flags.save_engine.empty()) engine.save(flags.save_engine);
  if (flags.verbose) print_inspection(engine.inspect(), {.candidates = true});
  if (flags.dump_layers) {
    fmt::print("[I] Layer Information:\n");
    print_inspection(engine.inspect(), {});
  }
  if (flags.skip_inference) return;
  const TensorMap inputs = make_inputs(flags, engine.inputs(), 0);
  for (const auto& [name, tensor] : inputs)
    fmt::print("[I] Input {}: ({})\n", printable(name), format_shape(tensor.shape()));
  const TensorMap outputs = time_queries(engine, inputs, flags);
  if (flags.dump_output) {
    fmt::print("[I] Output Tensors:\n");
    for (const TensorInfo& info : engine.outputs()) print_output(info.name, outputs.at(info.name));
  }
  if (flags.dump_profile || !flags.export_profile.empty()) report_profile(engine, inputs, flags);
}

}  // namespace

void trtexec_command(const std::vector<std::string>& words) {
  const auto announce = [&](std::string_view outcome) {
    fmt::print("&&&& {} Tempra.trtexec [Tempra {}] # tempra trtexec", outcome, version());
    for (const std::string& word : words) fmt::print(" {}", printable(word));
    fmt::print("\n");
  };
  try {
    const Flags flags = read_trtexec_flags(words);
    if (flags.help) return fmt::print("{}", trtexec_help());
    announce("RUNNING");
    execute(flags);
    announce("PASSED");
  } catch (...) {
    announce("FAILED");
    throw;
  }
}

}  // namespace tempra::cli
