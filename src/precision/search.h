// The precision auto.
#pragma once

#include "precision/workshop.h"

namespace tempra::precision {

/// The fastest engine whose outputs stay within `tolerance` of fp32 on `samples`, and its error.
/// `fixed` has the user's own choices.
std::pair<Built, double> search(Workshop& workshop, const Recipe& fixed, const Samples& samples,
                                double tolerance);

}  // namespace tempra::precision
