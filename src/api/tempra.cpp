#include <algorithm>

#include "base/error.h"
#include "base/log.h"
#include "base/random.h"
#include "base/settings.h"
#include "builder/builder.h"
#include "device/registry.h"
#include "engine.h"
#include "onnx/import.h"

namespace tempra {
namespace {

/// The options with the settings in their empty fields.
LoadOptions resolve(LoadOptions options) {
  config::read_environment();
  if (options.threads < 0) {
    fail(ErrorCode::invalid_argument, "expected a positive number of threads, found {}",
         options.threads);
  }
  if (options.effort < 0 || options.effort > 3) {
    fail(ErrorCode::invalid_argument, "expected an effort from 0 to 3, found {}", options.effort);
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
      if (!dim.max) guesses[dim.name] = dim.opt;
    }
  }
  if (guesses.empty()) return;
  log_line(Severity::info, "tuning at {}; give shapes to tune at other sizes",
           join(guesses, ", ", [](const auto& guess) {
             return fmt::format("{} = {}", quote(guess.first), guess.second);
           }));
}

/// How well a plan suits a device. 0 is not at all, and 1 is the same hardware with other
/// libraries.
int suitability(const plan::Plan& plan, const device::Device& device) {
  plan::Fingerprint here = runtime::fingerprint(device);
  if (!plan.target.runs_on(here)) return plan.target.same_hardware(here);
  return 2 + 2 * (plan.target.name == here.name) + (plan.target.device == here.device);
}

/// The best device that the file has a plan for, else the best of all.
device::Device& device_for(const plan::EngineFile& file) {
  device::Device* best = nullptr;
  std::pair<int, int> best_score;
  for (const auto& plan : file.plans) {
    for (device::Device* device : device::list_devices(plan->target.device.kind)) {
      std::pair score(device->info().rank, suitability(*plan, *device));
      if (score.second == 0 || (best != nullptr && score <= best_score)) continue;
      best = device;
      best_score = score;
    }
  }
  return best != nullptr ? *best : device::best_device();
}

Engine load_engine(const std::filesystem::path& path, const LoadOptions& options) {
  plan::EngineFile file = plan::load(path);
  device::Device& device = options.device.empty()
                               ? device_for(file)
                               : device::find_device(Device::parse(options.device));
  std::string name = quote(path.filename().string());
  auto& plans = file.plans;
  std::stable_sort(plans.begin(), plans.end(), [&](const auto& a, const auto& b) {
    return suitability(*a, device) > suitability(*b, device);
  });
  log_line(Severity::info, "loading {} on {}", name, device.text());
  if (suitability(*plans[0], device) < 2) {
    log_line(Severity::warning,
             "{} has no plan for {}, only for {}; tuning it anew. Save it to keep the new plan",
             name, runtime::fingerprint(device).text(),
             join(plans, " and ", [](const auto& plan) { return plan->target.text(); }));
    plans.insert(plans.begin(),
                 std::make_shared<plan::Plan>(builder::make_plan(file.model, device, options)));
  }
  return Engine(std::make_shared<Engine::Impl>(std::move(file), device, options, name));
}

}  // namespace

std::shared_ptr<Engine::Impl> api::build_engine(const std::function<ir::Graph()>& import,
                                                const BuildOptions& given,
                                                const std::string& name) {
  LoadOptions options = resolve(given);
  device::Device& device = options.device.empty()
                               ? device::best_device()
                               : device::find_device(Device::parse(options.device));
  std::string precision = given.precision.empty() ? config::text("precision") : given.precision;
  std::shared_ptr<const plan::Model> model = builder::optimize(import(), precision);
  log_line(Severity::info, "building {} for {}", name, device.text());
  log_guesses(model->inputs());
  auto plan = std::make_shared<plan::Plan>(builder::make_plan(model, device, options));
  return std::make_shared<Engine::Impl>(plan::EngineFile{model, {plan}}, device, options, name);
}

std::string_view version() { return TEMPRA_VERSION; }

Engine build(const std::filesystem::path& model, const BuildOptions& options) {
  return api::guarded([&] {
    return Engine(api::build_engine([&] { return onnx::import_file(model, {options.shapes}); },
                                    options, quote(model.filename().string())));
  });
}

Engine build(std::span<const std::byte> model, const BuildOptions& options) {
  return api::guarded([&] {
    return Engine(api::build_engine([&] { return onnx::import_bytes(model, {options.shapes}); },
                                    options, "an engine"));
  });
}

Engine load(const std::filesystem::path& engine, const LoadOptions& options) {
  return api::guarded([&] { return load_engine(engine, resolve(options)); });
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
    std::vector<int64_t> shape;
    for (const DimInfo& dim : input.shape) shape.push_back(dim.opt);
    Tensor tensor(input.dtype, shape);
    fill_random(tensor, seed * inputs.size() + tensors.size());
    tensors.emplace(input.name, tensor);
  }
  return tensors;
}

}  // namespace tempra
