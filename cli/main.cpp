// The `tempra` command: its grammar and its exit status.
#include <CLI/CLI.hpp>
#include <cerrno>
#include <cstdio>
#include <cstring>

#include "commands.h"
#include "text.h"

namespace tempra::cli {
namespace {

constexpr int failure = 1;
constexpr int wrong_usage = 2;

/// An empty value, as from a shell variable that is not set, must not pass for no option at all.
std::string refuse_empty(const std::string& value) {
  return value.empty() ? "expected a value" : "";
}

std::function<std::string(const std::string&)> above_zero(const std::string& what) {
  return [what](const std::string& value) {
    return std::strtod(value.c_str(), nullptr) > 0 ? "" : "expected " + what + " above zero";
  };
}

void add_tactic_options(CLI::App& command, Arguments& arguments) {
  const auto add_text = [&](const char* flag, std::string& value, const char* type,
                            const char* help) {
    command.add_option(flag, value, help)->check(refuse_empty)->type_name(type);
  };
  command.add_option("--effort", arguments.effort, "From 0, the quickest build, to 3; default: 2")
      ->check(CLI::Range(0, 3).description(""))
      ->type_name("N");
  command
      .add_option("--time-limit", arguments.time_limit, "Then take the best tactics found so far")
      ->check(above_zero("a number of seconds"))
      ->type_name("SECONDS");
  command.add_flag("--require-cache", arguments.require_cache,
                   "Fail where the timing cache lacks a time");
  add_text("--tactics", arguments.tactics, "POLICY.json", "Rules that ban and pin tactics");
  add_text("--tactic-sources", arguments.tactic_sources, "LIST",
           "Libraries to use: cublaslt,onednn; or not to use: -cudnn");
  add_text("--workspace", arguments.workspace, "SIZE",
           "Most scratch memory that a tactic may use: 64M");
  command.add_flag("--deterministic", arguments.deterministic,
                   "Only tactics that give the same bits on every run");
  command.add_flag("--hardware-compatible", arguments.hardware_compatible,
                   "Only code that runs on any NVIDIA GPU from capability 8.0");
}

void add_precision_options(CLI::App& command, Arguments& arguments) {
  command.add_option("--precision", arguments.precision, "Default: the model's own types")
      ->check(CLI::IsMember({"fp64", "fp32", "tf32", "fp16", "bf16", "fp8", "int8", "auto"}))
      ->type_name("P");
  command.add_option("--tolerance", arguments.tolerance, "The relative error that is accepted")
      ->check(above_zero("a number"))
      ->type_name("E");
  command
      .add_option("--layer-precision", arguments.layer_precisions,
                  "For the nodes whose names match; * is any text")
      ->allow_extra_args(false)
      ->type_name("PATTERN=P");
  command
      .add_option("--calibration", arguments.calibration,
                  "Sample inputs: a .npz or .npy file, or a folder of them; or saved ranges")
      ->allow_extra_args(false)
      ->check(refuse_empty)
      ->type_name("PATH");
  command.add_option("--save-calibration", arguments.save_calibration, "Keep the samples' ranges")
      ->check(refuse_empty)
      ->type_name("FILE.json");
}

void add_build_options(CLI::App& command, Arguments& arguments) {
  const size_t own = command.get_options().size();
  command
      .add_option("--device", arguments.device,
                  "Such as cpu, cuda or cuda:1; default: the best one")
      ->check(refuse_empty)
      ->type_name("D");
  add_precision_options(command, arguments);
  command
      .add_option("--shape", arguments.shapes,
                  "An input's range of shapes, or one shape: x=1x3x224x224. A name that is "
                  "repeated starts another profile")
      ->allow_extra_args(false)
      ->type_name("NAME=MIN:OPT:MAX");
  command.add_option("--timing-cache", arguments.timing_cache, "Reuse and keep the tactics' times")
      ->check(refuse_empty)
      ->type_name("FILE");
  command.add_option("--memory-limit", arguments.memory_limit, "Most that the engine may hold: 2G")
      ->check(refuse_empty)
      ->type_name("SIZE");
  command.add_option("--threads", arguments.threads, "Host threads that one run may use")
      ->check(CLI::Range(1, 65536).description(""))
      ->type_name("N");
  command
      .add_option("--feed", arguments.feed, "Keep this input, which has an initializer, an input")
      ->allow_extra_args(false)
      ->type_name("NAME");
  add_tactic_options(command, arguments);
  const std::vector<CLI::Option*> options = command.get_options();
  for (CLI::Option* option : std::span(options).subspan(own)) {
    option->each([&arguments](const std::string&) { arguments.tunes = true; });
  }
  command.add_option("--operators", arguments.operators, "A library of custom operators")
      ->allow_extra_args(false)
      ->check(refuse_empty)
      ->type_name("FILE.so");
}

void add_model(CLI::App& command, Arguments& arguments, const std::string& description) {
  command.add_option("MODEL", arguments.model, description)->required()->type_name("");
  add_build_options(command, arguments);
}

void add_serving_options(CLI::App& command, Arguments& arguments) {
  server::Options& serving = arguments.serving;
  const auto add_number = [&](const char* flag, auto& value, int least, int most,
                              const char* help) {
    command.add_option(flag, value, help)
        ->check(CLI::Range(least, most).description(""))
        ->type_name("N");
  };
  command.add_option("MODEL", arguments.models, "ONNX models, engine files, or folders of them")
      ->required()
      ->type_name("");
  command.add_option("--host", serving.host, "The address to listen on; default: 127.0.0.1")
      ->check(refuse_empty)
      ->type_name("HOST");
  add_number("--port", serving.port, 0, 65535, "0 for any that is free; default: 8000");
  command.add_option("--token-file", arguments.token_file, "Require this file's bearer token")
      ->check(refuse_empty)
      ->type_name("FILE");
  add_number("--max-batch", serving.max_batch, 1, 1 << 20, "Most rows in a batch; default: 32");
  command
      .add_option("--batch-delay", arguments.batch_delay_ms,
                  "How long a request may wait for a batch to fill; default: 0")
      ->check(CLI::Range(0.0, 6e4).description(""))
      ->type_name("MS");
  add_number("--max-queue", serving.max_queue, 1, 1 << 20,
             "Most requests that wait for each model; default: 256");
  command.add_option("--max-request", arguments.max_request, "The largest body; default: 64M")
      ->check(refuse_empty)
      ->type_name("SIZE");
  add_number("--contexts", serving.contexts, 1, 64,
             "Runs at once of each model on each device; default: 1 on the CPU, else 2");
}

void define_commands(CLI::App& app, Arguments& arguments) {
  const auto add = [&](const char* name, const char* help,
                       void (*function)(const Arguments&)) -> CLI::App& {
    return *app.add_subcommand(name, help)->callback([&arguments, function] {
      for (const std::string& library : arguments.operators) load_operators(library);
      function(arguments);
    });
  };
  const auto add_inputs = [&](CLI::App& command, const char* help) {
    command.add_option("-i,--input", arguments.inputs, help)
        ->allow_extra_args(false)
        ->type_name("NAME=FILE.npy|FILE.npz");
    command.add_option("--item", arguments.items, "The next item of an input that is a sequence")
        ->allow_extra_args(false)
        ->type_name("NAME=FILE.npy");
  };
  const auto add_output = [&](CLI::App& command, const char* type, const char* help) {
    command.add_option("-o,--output", arguments.output, help)->required()->type_name(type);
  };
  const auto add_json = [&](CLI::App& command) {
    return command.add_flag("--json", arguments.json, "Print JSON");
  };
  const auto add_no_retune = [&](CLI::App& command) {
    command.add_flag("--no-retune", arguments.no_retune,
                     "Fail if the engine has no plan for the device");
  };
  const auto add_model_or_engine = [&](CLI::App& command) {
    add_model(command, arguments, "An ONNX model or an engine file");
    add_no_retune(command);
  };

  CLI::App& build = add("build", "Tune a model for a device, and save the engine", build_command);
  add_output(build, "FILE.tempra", "The engine file to write");
  build.add_option("--refit", arguments.refit, "Give the engine MODEL this model's weights")
      ->check(refuse_empty)
      ->type_name("NEW.onnx");
  add_model(build, arguments, "An ONNX model, or an engine file to add a plan to");

  CLI::App& run = add("run", "Run a model on inputs from files", run_command);
  add_inputs(run, "An input; repeat it for each one");
  add_output(run, "FILE.npz", "Where to write the outputs");
  add_model_or_engine(run);

  CLI::App& bench = add("bench", "Measure latency, throughput and memory", bench_command);
  add_inputs(bench, "An input; default: seeded values");
  bench.add_option("--runs", arguments.runs, "Runs to time; default: a second's worth")
      ->check(CLI::Range(1, 100'000'000).description(""))
      ->type_name("N");
  bench.add_flag("--profile", arguments.profile, "Also time each layer");
  add_json(bench);
  add_model_or_engine(bench);

  CLI::App& check = add("check", "Compare a build with the reference evaluator", check_command);
  add_inputs(check, "An input; default: seeded values");
  check
      .add_option("--save-layer", arguments.save_layer,
                  "Write the first layer that drifts here, as model.onnx and inputs.npz")
      ->check(refuse_empty)
      ->type_name("FOLDER");
  add_model(check, arguments, "An ONNX model");

  CLI::App& inspect = add("inspect", "Show an engine's layers and tactics", inspect_command);
  CLI::Option* json = add_json(inspect);
  CLI::Option* candidates =
      inspect.add_flag("--candidates", arguments.candidates,
                       "List each layer's tactics, with their times or why they were rejected");
  CLI::Option* pins =
      inspect.add_flag("--pins", arguments.pins, "Print a policy that pins the choices")
          ->excludes(json, candidates);
  inspect
      .add_option("--html", arguments.html, "Write a page that shows the graph, times and memory")
      ->check(refuse_empty)
      ->type_name("FILE")
      ->excludes(json, candidates, pins);
  add_model_or_engine(inspect);

  CLI::App& serve = add("serve", "Serve models over HTTP, by KServe's v2 protocol", serve_command);
  add_serving_options(serve, arguments);
  add_build_options(serve, arguments);
  add_no_retune(serve);

  app.add_subcommand("trtexec", "Build and time an engine, with the flags of TensorRT's trtexec");

  CLI::App& devices =
      add("devices", "List the devices, best first, and diagnose the back ends", devices_command);
  add_json(devices);
  devices
      .add_option("--check", arguments.plugin, "Test a back end: its file, its kind or one device")
      ->check(refuse_empty)
      ->type_name("PLUGIN");
  add_json(add("config", "List the settings and where their values come from", config_command));
}

int report(int status, const std::string& message) {
  std::fflush(stdout);
  std::fprintf(stderr, "tempra: %s\n", printable(message, true).c_str());
  return status;
}

int execute(int argc, char** argv) {
  Arguments arguments;
  CLI::App app("Tunes ONNX models for a device, and runs them.", "tempra");
  app.set_version_flag("--version", "tempra " + std::string(version()));
  app.require_subcommand(0, 1);
  define_commands(app, arguments);
  try {
    if (argc > 1 && std::string_view(argv[1]) == "trtexec") {  // Its grammar is its own.
      trtexec_command({argv + 2, argv + argc});
    } else if (app.parse(argc, argv); app.get_subcommands().empty()) {
      std::fputs(app.help().c_str(), stderr);
      return wrong_usage;
    }
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    return report(wrong_usage, std::string(error.what()) + "; see --help");
  } catch (const UsageError& error) {
    return report(wrong_usage, error.what());
  } catch (const std::bad_alloc&) {
    return report(failure, "the host is out of memory");
  } catch (const std::exception& error) {
    return report(failure, error.what());
  }
  if (std::fflush(stdout) != 0 || std::ferror(stdout)) {
    return report(failure, std::string("cannot write the results: ") + std::strerror(errno));
  }
  return 0;
}

}  // namespace
}  // namespace tempra::cli

int main(int argc, char** argv) { return tempra::cli::execute(argc, argv); }
