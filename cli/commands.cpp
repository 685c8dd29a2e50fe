#include "commands.h"

#include <fmt/core.h>

#include <algorithm>
#include <chrono>

#include "machine.h"
#include "npy.h"
#include "reports.h"
#include "text.h"
#include "tuning.h"

namespace tempra::cli {
namespace {

void require_onnx(const Arguments& arguments) {
  if (!is_engine_file(arguments.model)) return;
  throw UsageError(
      fmt::format("expected an ONNX model, but '{}' is an engine file", arguments.model));
}

/// In the model's order. A sequence gives "NAME/0", "NAME/1"..., and an empty optional nothing.
Arrays list_arrays(const std::vector<TensorInfo>& order, const TensorMap& outputs) {
  Arrays arrays;
  for (const TensorInfo& info : order) {
    const Tensor& output = outputs.at(info.name);
    if (output.kind() == Tensor::Kind::array) arrays.emplace_back(info.name, output);
    for (size_t i = 0; i < output.items().size(); ++i) {
      const std::string name = fmt::format("{}/{}", info.name, i);
      if (outputs.contains(name)) {
        throw std::runtime_error(fmt::format("an item and an output are both named '{}'", name));
      }
      arrays.emplace_back(name, output.items()[i]);
    }
  }
  return arrays;
}

}  // namespace

void build_command(const Arguments& arguments) {
  if (!arguments.refit.empty() && !is_engine_file(arguments.model)) {
    throw UsageError(fmt::format(
        "--refit: expected MODEL to be an engine file, but '{}' is not one", arguments.model));
  }
  Tuning tuning(arguments);
  check_output(arguments, true);
  const auto start = std::chrono::steady_clock::now();
  const Engine engine = arguments.refit.empty()
                            ? build(arguments.model, tuning.options())
                            : refit(arguments.model, arguments.refit, tuning.options());
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  tuning.finish();
  engine.save(arguments.output);
  print_build(engine, arguments.output, elapsed.count());
}

void run_command(const Arguments& arguments) {
  check_output(arguments, false);
  TensorMap inputs = read_inputs(arguments);
  const Engine engine = open_engine(arguments);
  adopt_types(engine.inputs(), inputs);
  const Arrays outputs = list_arrays(engine.outputs(), engine.run(inputs));
  write_npz(arguments.output, outputs);
  Table table;
  for (const auto& [name, output] : outputs) {
    table.push_back({name, std::string(dtype_name(output.dtype())), format_shape(output.shape())});
  }
  print_table(table);
}

void bench_command(const Arguments& arguments) {
  TensorMap inputs = read_inputs(arguments);
  const Engine engine = open_engine(arguments);
  adopt_types(engine.inputs(), inputs);
  if (inputs.empty()) inputs = sample_inputs(engine.inputs());
  print_benchmark(engine, measure(engine, inputs, arguments.runs, arguments.profile), arguments);
}

void check_command(const Arguments& arguments) {
  require_onnx(arguments);
  TensorMap inputs = read_inputs(arguments);
  if (lacks_types(inputs)) adopt_types(open_engine(arguments).inputs(), inputs);
  Tuning tuning(arguments);
  const CheckReport report = check(arguments.model, tuning.options(), inputs);
  tuning.finish();

  size_t failures = 0;
  Table table = {{"output", "error", fmt::format("within {:.0e}", report.tolerance)}};
  for (const TensorError& output : report.outputs) {
    const bool within = output.error <= report.tolerance;  // False for NaN.
    failures += !within;
    table.push_back({output.name, fmt::format("{:.2e}", output.error), within ? "yes" : "NO"});
  }
  print_table(table);
  if (report.first_drift) {
    fmt::print("The first layer that drifts is {}, by {:.2e}.\n",
               printable(report.first_drift->name), report.first_drift->error);
  }
  if (failures > 0) {
    throw std::runtime_error(fmt::format("{} of {} outputs are too far from the reference",
                                         failures, report.outputs.size()));
  }
}

void inspect_command(const Arguments& arguments) {
  // Options ask how the file would load; without any it is only read, which needs no device.
  const bool only_read =
      !arguments.tunes && !arguments.no_retune && is_engine_file(arguments.model);
  if (arguments.pins) {
    fmt::print("{}", only_read ? pinning_policy(arguments.model)
                               : open_engine(arguments).pinning_policy());
    return;
  }
  print_inspection(only_read ? inspect(arguments.model) : open_engine(arguments).inspect(),
                   arguments);
}

void devices_command(const Arguments& arguments) {
  if (arguments.plugin.empty()) return print_devices(arguments.json);
  const std::vector<PluginCheck> checks = check_plugin(arguments.plugin);
  print_checks(checks, arguments.json);
  if (auto failures =
          std::ranges::count(checks, PluginCheck::Outcome::failed, &PluginCheck::outcome)) {
    throw std::runtime_error(fmt::format("{} of {} checks failed", failures, checks.size()));
  }
}

void config_command(const Arguments& arguments) { print_settings(arguments.json); }

}  // namespace tempra::cli
