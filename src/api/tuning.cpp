#include "tuning.h"

#include "base/error.h"
#include "base/log.h"
#include "builder/builder.h"
#include "builder/record.h"
#include "builder/refit.h"

namespace tempra::api {
namespace {

Engine tune(plan::EngineFile file, device::Device& device, const builder::Tuning& tuning,
            const std::string& name) {
  auto plan = std::make_shared<plan::Plan>(builder::make_plan(file.model, device, tuning));
  std::erase_if(file.plans, [&](const auto& other) {
    return other->target.runs_on(plan->target) && other->target.name == plan->target.name;
  });
  file.plans.insert(file.plans.begin(), plan);
  return start(std::move(file), device, tuning, name);
}

}  // namespace

const bool kHasBuilder = true;

Engine retune(plan::EngineFile file, device::Device& device, builder::Tuning tuning, bool in_part,
              const std::string& problem, const std::string& name) {
  if (in_part)
    tuning.effort = std::min(tuning.effort, builder::Record::read(*tuning.earlier).effort);
  log_line(Severity::warning, "{}; tuning {} anew. Save it to keep the new plan", problem,
           in_part ? "the layers that are affected" : "it");
  return tune(std::move(file), device, tuning, name);
}

Engine add_plan(plan::EngineFile file, device::Device& device, const LoadOptions& options,
                bool portable, const std::string& name) {
  put_best_first(file, device);
  builder::Tuning tuning = make_tuning(options, file.plans[0]);
  tuning.portable = portable;
  return tune(std::move(file), device, tuning, name);
}

Engine refit_plans(plan::EngineFile file, std::shared_ptr<const plan::Model> model,
                   device::Device& device, const LoadOptions& options, const std::string& name) {
  builder::require_same_architecture(*file.model, *model);
  bool shares = builder::can_share_plans(*file.model, *model);
  file.model = std::move(model);
  if (shares) return start_or_retune(std::move(file), device, options, name);

  const char* why = "the new weights change the engine's code";
  if (put_best_first(file, device) == Fit::none) {
    fail(ErrorCode::unsupported, "{}, so {} must be refitted on {}, not on {}", why, name,
         targets(file), device.text());
  }
  builder::Tuning tuning = make_tuning(options, file.plans[0]);
  tuning.keeps_choices = tuning.refits = true;
  tuning.portable = file.plans[0]->target.portable;
  tuning.effort = builder::Record::read(*tuning.earlier).effort;
  file.plans.erase(file.plans.begin());
  if (!file.plans.empty()) {
    log_line(Severity::warning, "{}, so the refitted engine has no plan for {}", why,
             targets(file));
  }
  file.plans.clear();
  return tune(std::move(file), device, tuning, name);
}

}  // namespace tempra::api
