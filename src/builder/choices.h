// Shows a build's choices: to the selector, and in the plan.
#pragma once

#include "builder/record.h"
#include "builder/region.h"

namespace tempra::builder {

/// Asks the selector about each layer that has new regions among these, which must be tuned. Those
/// that lose an option are untuned again.
void consult_selector(const TacticSelector& selector, RegionTable& regions,
                      const std::set<int>& ids);

void record_choices(const plan::Plan& plan, RegionTable& regions,
                    std::vector<Record::Choice>& choices);

/// Gives each candidate of the plan its time or its reason, and tells the selector the choices.
void explain_choices(plan::Plan& plan, const TacticSelector& selector, RegionTable& regions);

}  // namespace tempra::builder
