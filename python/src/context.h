// Running engines on Python's tensors.
#pragma once

#include <nanobind/nanobind.h>

#include "tempra/engine.hpp"

namespace tempra::python {

/// Adds Context and Event to the module, and `run` and `context` to Engine.
void bind_runs(nanobind::module_& module, nanobind::class_<Engine>& engine);

}  // namespace tempra::python
