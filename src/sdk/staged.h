// Anchors that are no nest of loops: sort, suppress and resample. Each has a kernel of its own over
// dense operands. Elementwise kernels before it make those, and one after it does what follows.
#pragma once

#include <vector>

#include "sdk/printer.h"

namespace tempra::sdk {

bool is_staged(const ir::Node& anchor);
std::vector<KernelSource> write_stages(const Region& region, const ir::Node& anchor,
                                       Dialect dialect);

}  // namespace tempra::sdk
