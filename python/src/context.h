// Running engines on Python's tensors.
#pragma once

#include <nanobind/nanobind.h>

#include "tempra/tempra.hpp"

namespace tempra::python {

/// Adds Context and Event to the module, and `run` and `context` to Engine.
void bind_runs(nanobind::module_& module, nanobind::class_<Engine>& engine);

/// Copies a dict of tensors to the host, as the next of the options' samples.
void add_sample(BuildOptions& options, const nanobind::dict& values, nanobind::handle convert);

}  // namespace tempra::python
