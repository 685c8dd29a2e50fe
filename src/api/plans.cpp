#include "plans.h"

#include <algorithm>

#include "base/error.h"
#include "builder/record.h"
#include "device/registry.h"
#include "tuning.h"

namespace tempra::api {
namespace {

device::Wanted wanted(const plan::Plan& plan) {
  return {plan.target.device, plan.target.name, plan.target.architecture};
}

Fit fit(const plan::Plan& plan, const device::Device& device) {
  if (!device::is_compatible(wanted(plan), device.present())) return Fit::none;
  return builder::holds_under(plan, device.info().libraries) ? Fit::runs : Fit::hardware;
}

/// How well a plan suits a device: the more the better.
auto suitability(const plan::Plan& plan, const device::Device& device) {
  Fit found = fit(plan, device);
  if (found == Fit::none) return std::tuple(found, false, device::Preference(), false);
  return std::tuple(found, !plan.target.portable,
                    device::preference(wanted(plan), device.present()),
                    plan.target.libraries == device.info().libraries);
}

/// Whether the plan has points that it could do without.
bool can_shrink(const plan::Model& model, const plan::Plan& plan) {
  return std::ssize(plan.points) > model.graph.symbols->profile_count();
}

bool asks_for_others(const builder::Tuning& tuning) {
  return tuning.selector.select || tuning.constraints->text() != tuning.earlier->constraints;
}

}  // namespace

Fit put_best_first(plan::EngineFile& file, const device::Device& device) {
  auto& plans = file.plans;
  auto best = std::max_element(plans.begin(), plans.end(), [&](const auto& a, const auto& b) {
    return suitability(*a, device) < suitability(*b, device);
  });
  std::rotate(plans.begin(), best, best + 1);
  return fit(*plans[0], device);
}

std::string targets(const plan::EngineFile& file) {
  return join(file.plans, " and ", [](const auto& plan) { return plan->target.text(); });
}

Engine start(plan::EngineFile file, device::Device& device, const LoadOptions& options,
             const std::string& name) {
  return Engine(std::make_shared<Engine::Impl>(std::move(file), device, options, name));
}

device::Device& device_for(const plan::EngineFile& file) {
  device::Device* best = nullptr;
  std::pair<int, decltype(suitability(*file.plans[0], *best))> best_score;
  for (const auto& plan : file.plans) {
    for (device::Device* device : device::list_devices(plan->target.device.kind)) {
      std::pair score(device->info().rank, suitability(*plan, *device));
      if (std::get<Fit>(score.second) == Fit::none || (best != nullptr && score <= best_score)) {
        continue;
      }
      best = device;
      best_score = score;
    }
  }
  return best != nullptr ? *best : device::best_device();
}

builder::Tuning make_tuning(const LoadOptions& options, std::shared_ptr<const plan::Plan> earlier) {
  builder::Tuning tuning(options);
  tuning.constraints = std::make_shared<builder::Constraints>(
      builder::Constraints::from(options, earlier ? earlier->constraints : ""));
  tuning.earlier = std::move(earlier);
  return tuning;
}

Engine start_or_retune(plan::EngineFile file, device::Device& device, const LoadOptions& options,
                       const std::string& name) {
  Fit found = put_best_first(file, device);
  builder::Tuning tuning = make_tuning(options, file.plans[0]);
  tuning.keeps_choices = !asks_for_others(tuning);
  tuning.portable = found != Fit::none && file.plans[0]->target.portable;
  const bool retunes = options.retune && kHasBuilder;
  std::string problem;
  if (found != Fit::runs) {
    problem = fmt::format("{} has no plan for {}, only for {}", name,
                          runtime::fingerprint(device).text(), targets(file));
  } else if (!tuning.keeps_choices) {
    problem = fmt::format("{} was tuned under other constraints on its tactics", name);
  } else {
    try {
      return start(file, device, options, name);
    } catch (const Error& error) {
      // Another release of a back end may lack a tactic, and fewer points need less memory.
      bool too_large = error.code() == ErrorCode::out_of_memory && retunes &&
                       can_shrink(*file.model, *file.plans[0]);
      if (error.code() != ErrorCode::unsupported && !too_large) throw;
      problem = fmt::format("the plan of {} does not load: {}", name, error.what());
    }
  }
  if (!retunes) {
    fail(ErrorCode::unsupported,
         "{}, and {}; `tempra build` adds a plan to an engine file. The devices here are {}",
         problem, kHasBuilder ? "retuning is off" : "the runtime library cannot tune",
         join(device::list_devices(), " and ", [](const device::Device* each) {
           return fmt::format("{} {} ({})", each->id().id(), quote(each->info().name),
                              each->info().architecture);
         }));
  }
  return retune(std::move(file), device, tuning, found != Fit::none && tuning.keeps_choices,
                problem, name);
}

}  // namespace tempra::api
