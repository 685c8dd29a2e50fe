#include "load.h"

#include <algorithm>

#include "base/error.h"
#include "base/log.h"
#include "base/settings.h"
#include "builder/record.h"
#include "calls/custom.h"
#include "device/registry.h"
#include "plans.h"
#include "settings.h"

namespace tempra {
namespace api {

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

device::Device& named_device(const LoadOptions& options) {
  return options.device.empty() ? device::best_device()
                                : device::find_device(Device::parse(options.device));
}

std::string name_of(const std::filesystem::path& path) { return quote(path.filename().string()); }

plan::EngineFile open_file(const std::filesystem::path& path, const LoadOptions& options) {
  if (!options.data_folder.empty()) {
    fail(ErrorCode::invalid_argument, "{} is an engine, which needs no data folder",
         quote(path.string()));
  }
  plan::EngineFile file = plan::load(path);
  calls::check_customs(file.model->graph);
  return file;
}

void refuse_fixed_options(const std::filesystem::path& path, const BuildOptions& given) {
  if (!given.precision.empty() || !given.shapes.empty() || !given.profiles.empty() ||
      !given.feed.empty() || !given.layer_precisions.empty() || !given.samples.empty() ||
      !given.calibration.empty() || !given.save_calibration.empty() || given.tolerance != 0) {
    fail(ErrorCode::invalid_argument,
         "{} is an engine, whose precision, inputs and shapes are fixed; give the ONNX model to "
         "change them",
         quote(path.string()));
  }
}

}  // namespace api

std::string_view version() { return TEMPRA_VERSION; }

void register_operator(const tempra_operator& custom) {
  api::guarded([&] { calls::register_custom(custom); });
}

void load_operators(const std::filesystem::path& library) {
  api::guarded([&] { calls::load_library(library); });
}

Engine load(const std::filesystem::path& engine, const LoadOptions& options) {
  return api::guarded([&] {
    LoadOptions all = api::resolve(options);
    plan::EngineFile file = api::open_file(engine, all);
    device::Device& device = all.device.empty() ? api::device_for(file) : api::named_device(all);
    log_line(Severity::info, "loading {} on {}", api::name_of(engine), device.text());
    return api::start_or_retune(std::move(file), device, all, api::name_of(engine));
  });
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

}  // namespace tempra
