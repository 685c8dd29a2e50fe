#include <algorithm>

#include "base/error.h"
#include "base/log.h"
#include "base/random.h"
#include "base/settings.h"
#include "builder/record.h"
#include "builder/refit.h"
#include "calls/custom.h"
#include "device/registry.h"
#include "engine.h"
#include "onnx/import.h"
#include "plans.h"
#include "precision/build.h"
#include "settings.h"

namespace tempra {
namespace {

/// The options with the settings in their empty fields.
LoadOptions resolve(LoadOptions options) {
  api::refresh_settings();
  if (options.threads < 0) {
    fail(ErrorCode::invalid_argument, "expected a positive number of threads, found {}",
         options.threads);
  }
  if (options.effort < 0 || options.effort > 3) {
    fail(ErrorCode::invalid_argument, "expected an effort from 0 to 3, found {}", options.effort);
  }
  if (!(options.time_limit >= 0)) {
    fail(ErrorCode::invalid_argument, "expected a time limit in seconds, found {}",
         options.time_limit);
  }
  if (options.require_cache && options.timing_cache.empty()) {
    fail(ErrorCode::invalid_argument, "the timing cache is required, but none is named");
  }
  int64_t threads = options.threads > 0 ? options.threads : config::integer("threads_per_run");
  options.threads = static_cast<int>(std::min(threads, config::integer("max_threads")));
  if (options.device.empty()) options.device = config::text("device");
  return options;
}

/// Tells people of the sizes that were guessed.
void log_guesses(const std::vector<TensorInfo>& inputs) {
  std::map<std::string, int64_t> guesses;
  for (const TensorInfo& input : inputs) {
    for (const DimInfo& dim : input.shape) {
      if (!dim.max && !input.sequence) guesses[dim.name] = dim.opt;
    }
  }
  if (guesses.empty()) return;
  log_line(Severity::info, "tuning at {}; give shapes to tune at other sizes",
           join(guesses, ", ", [](const auto& guess) {
             return fmt::format("{} = {}", quote(guess.first), guess.second);
           }));
}

device::Device& named_device(const LoadOptions& options) {
  return options.device.empty() ? device::best_device()
                                : device::find_device(Device::parse(options.device));
}

/// Whether the plan is to be for the device's family.
bool is_portable(const BuildOptions& options, const device::Device& device) {
  if (options.hardware_compatible && *device.info().family == '\0') {
    fail(ErrorCode::unsupported,
         "{} has no hardware-compatible code; that is for NVIDIA's GPUs from capability 8.0",
         device.text());
  }
  return options.hardware_compatible;
}

std::string name_of(const std::filesystem::path& path) { return quote(path.filename().string()); }

bool is_engine_file(const std::filesystem::path& path) {
  return MappedFile::open(path)->bytes().starts_with(std::string_view("TEMPRA\0\0", 8));
}

/// The graph as the file has it, with its ports.
std::shared_ptr<plan::Model> import_model(const api::Import& import, const BuildOptions& options) {
  ir::Ports ports;
  auto model = std::make_shared<plan::Model>(
      import({options.shapes, options.profiles, options.feed, options.data_folder, &ports}), 0);
  model->ports = std::move(ports);
  return model;
}

/// For an engine file that is to run.
plan::EngineFile open_file(const std::filesystem::path& path, const LoadOptions& options) {
  if (!options.data_folder.empty()) {
    fail(ErrorCode::invalid_argument, "{} is an engine, which needs no data folder",
         quote(path.string()));
  }
  plan::EngineFile file = plan::load(path);
  calls::check_customs(file.model->graph);
  return file;
}

Tensor sample(const TensorInfo& input, uint64_t seed) {
  std::vector<int64_t> shape(input.ranked ? 0 : 1, 2);
  for (const DimInfo& dim : input.shape) shape.push_back(dim.opt);
  Tensor tensor(input.dtype, shape);
  if (input.dtype != DType::string) {
    fill_random(tensor, seed);
    return tensor;
  }
  // Digits, since they also pass as numbers.
  for (int64_t i = 0; i < tensor.size(); ++i) {
    tensor.data<std::string>()[i] = std::to_string((seed + i) % 10);
  }
  return tensor;
}

Engine build_from_engine(const std::filesystem::path& path, const BuildOptions& given) {
  if (!given.precision.empty() || !given.shapes.empty() || !given.profiles.empty() ||
      !given.feed.empty() || !given.layer_precisions.empty() || !given.samples.empty() ||
      !given.calibration.empty() || !given.save_calibration.empty() || given.tolerance != 0) {
    fail(ErrorCode::invalid_argument,
         "{} is an engine, whose precision, inputs and shapes are fixed; give the ONNX model to "
         "change them",
         quote(path.string()));
  }
  LoadOptions options = resolve(given);
  device::Device& device = named_device(options);
  plan::EngineFile file = open_file(path, options);
  log_line(Severity::info, "adding a plan for {} to {}", device.text(), name_of(path));
  return api::add_plan(std::move(file), device, options, is_portable(given, device), name_of(path));
}

Engine refit_engine(const std::filesystem::path& path, const api::Import& import,
                    const LoadOptions& given) {
  LoadOptions options = resolve(given);
  plan::EngineFile file = plan::load(path);
  device::Device& device = options.device.empty() ? api::device_for(file) : named_device(options);
  builder::Origin origin = builder::Origin::read(file.model->origin);
  if (origin.calibrated) {
    fail(ErrorCode::unsupported,
         "{} was calibrated, and other weights give other ranges; build the new model instead, "
         "with a timing cache",
         name_of(path));
  }
  origin.options.data_folder = options.data_folder;
  auto import_alike = [&](const onnx::ImportOptions& how) {
    try {
      return import(how);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::invalid_argument) throw;
      fail(error.code(),
           "the model is of another architecture, as it does not take the shapes of {}: {}",
           name_of(path), error.what());
    }
  };
  auto model = precision::remake(*import_model(import_alike, origin.options), origin);
  log_line(Severity::info, "refitting {} on {}", name_of(path), device.text());
  return api::refit_plans(std::move(file), std::move(model), device, options, name_of(path));
}

}  // namespace

std::shared_ptr<Engine::Impl> api::build_engine(const Import& import, const BuildOptions& given,
                                                const std::string& name) {
  builder::Tuning options = make_tuning(resolve(given), nullptr);
  device::Device& device = named_device(options);
  BuildOptions origin = given;
  if (origin.precision.empty()) origin.precision = config::text("precision");
  if (origin.precision == "tf32" && !config::is_on("tensor_cores")) {
    log_line(Severity::warning, "tensor_cores is off, so tf32 is built as fp32");
    origin.precision = "fp32";
  }
  options.portable = is_portable(given, device);
  precision::check_options(origin);
  std::shared_ptr<plan::Model> imported = import_model(import, origin);
  log_line(Severity::info, "building {} for {}", name, device.text());
  log_guesses(imported->inputs());
  Ports ports(imported, false);
  auto pack = [&](const TensorMap& sample) {
    return imported->ports.empty() ? sample : ports.pack(sample);
  };
  return std::make_shared<Engine::Impl>(precision::build(*imported, origin, pack, device, options),
                                        device, options, name);
}

std::string_view version() { return TEMPRA_VERSION; }

void register_operator(const tempra_operator& custom) {
  api::guarded([&] { calls::register_custom(custom); });
}

void load_operators(const std::filesystem::path& library) {
  api::guarded([&] { calls::load_library(library); });
}

Engine build(const std::filesystem::path& model, const BuildOptions& options) {
  return api::guarded([&] {
    if (is_engine_file(model)) return build_from_engine(model, options);
    return Engine(api::build_engine(
        [&](const onnx::ImportOptions& how) { return onnx::import_file(model, how); }, options,
        name_of(model)));
  });
}

Engine build(std::span<const std::byte> model, const BuildOptions& options) {
  return api::guarded([&] {
    return Engine(api::build_engine(
        [&](const onnx::ImportOptions& how) { return onnx::import_bytes(model, how); }, options,
        "an engine"));
  });
}

Engine load(const std::filesystem::path& engine, const LoadOptions& options) {
  return api::guarded([&] {
    LoadOptions all = resolve(options);
    plan::EngineFile file = open_file(engine, all);
    device::Device& device = all.device.empty() ? api::device_for(file) : named_device(all);
    log_line(Severity::info, "loading {} on {}", name_of(engine), device.text());
    return api::start_or_retune(std::move(file), device, all, name_of(engine));
  });
}

Engine refit(const std::filesystem::path& engine, const std::filesystem::path& model,
             const LoadOptions& options) {
  auto import = [&](const onnx::ImportOptions& how) { return onnx::import_file(model, how); };
  return api::guarded([&] { return refit_engine(engine, import, options); });
}

Engine refit(const std::filesystem::path& engine, std::span<const std::byte> model,
             const LoadOptions& options) {
  auto import = [&](const onnx::ImportOptions& how) { return onnx::import_bytes(model, how); };
  return api::guarded([&] { return refit_engine(engine, import, options); });
}

std::string Engine::pinning_policy() const {
  return api::guarded([&] { return builder::pinning_policy(impl_->file.plans); });
}

std::string pinning_policy(const std::filesystem::path& engine) {
  return api::guarded([&] { return builder::pinning_policy(plan::load(engine).plans); });
}

std::string inspect(const std::filesystem::path& engine) {
  return api::guarded([&] {
    plan::EngineFile file = plan::load(engine);
    return plan::inspect(*file.model, file.plans, file.plans[0]->target.device);
  });
}

TensorMap sample_inputs(const std::vector<TensorInfo>& inputs, uint64_t seed) {
  TensorMap tensors;
  for (const TensorInfo& input : inputs) {
    if (input.optional) continue;  // A fed initializer may be a shape, which no sample would fit.
    uint64_t own = seed * inputs.size() + tensors.size();
    Tensor tensor = sample(input, own);
    if (input.sequence) tensor = Tensor::sequence(input.dtype, {tensor, sample(input, ~own)});
    tensors.emplace(input.name, tensor);
  }
  return tensors;
}

}  // namespace tempra
