#pragma once

#include "tempra/plugin.h"

namespace tempra::device {

/// tempra_host::read_region.
int read_region(const tempra_region* region, const int64_t* symbols,
                void (*emit)(void* user, const tempra_outline* outline), void* user);

}  // namespace tempra::device
