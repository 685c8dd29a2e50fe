// What holds for the whole process: devices, memory, settings and diagnostics.
#pragma once

#include "objects.h"
#include "tempra/memory.hpp"

namespace tempra::python {

void bind_process(nb::module_& module);
nb::dict describe(const MemoryStats& statistics);

}  // namespace tempra::python
