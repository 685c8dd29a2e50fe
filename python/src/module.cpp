// tempra._core: the C++ API as it is. The package around it checks arguments and gives the types.
#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <exception>

#include "buffers.h"
#include "context.h"
#include "dlpack.h"
#include "process.h"
#include "tempra/tempra.hpp"

namespace tempra::python {
namespace {

void raise_in_python(const Error& error) {
  const nb::object exception =
      nb::module_::import_("tempra._errors")
          .attr("from_code")(static_cast<int>(error.code()), lenient_text(error.what()),
                             lenient_text(error.node()));
  PyErr_SetObject(exception.type().ptr(), exception.ptr());
}

void translate_exception(const std::exception_ptr& exception, void*) {
  try {
    std::rethrow_exception(exception);
  } catch (const Error& error) {
    raise_in_python(error);
  }
}

nb::list describe(const std::vector<TensorFormat>& tensors) {
  nb::list result;
  for (const TensorFormat& tensor : tensors) {
    result.append(nb::make_tuple(static_cast<int>(tensor.dtype), tensor.layout, tensor.shape,
                                 tensor.strides));
  }
  return result;
}

nb::tuple describe(const LayerInfo& layer) {
  nb::list nodes;
  for (const std::string& node : layer.nodes) nodes.append(lenient_text(node));
  return nb::make_tuple(lenient_text(layer.name), nodes, describe(layer.inputs),
                        describe(layer.outputs));
}

nb::tuple describe(const TacticCandidate& candidate) {
  return nb::make_tuple(lenient_text(candidate.tactic), lenient_text(candidate.source),
                        candidate.workspace, candidate.time_us, describe(candidate.inputs),
                        describe(candidate.outputs));
}

/// Either function may be None. What they raise passes through the build to its caller.
TacticSelector make_selector(nb::handle select, nb::handle report) {
  TacticSelector selector;
  if (!select.is_none()) {
    selector.select = [select](const LayerInfo& layer,
                               const std::vector<TacticCandidate>& candidates) {
      const nb::gil_scoped_acquire locked;
      nb::list all;
      for (const TacticCandidate& candidate : candidates) all.append(describe(candidate));
      return nb::cast<std::vector<size_t>>(select(describe(layer), all));
    };
  }
  if (!report.is_none()) {
    selector.report = [report](const std::vector<TacticChoice>& choices) {
      const nb::gil_scoped_acquire locked;
      nb::list all;
      for (const auto& [layer, candidate] : choices)
        all.append(nb::make_tuple(describe(layer), describe(candidate)));
      report(all);
    };
  }
  return selector;
}

/// Calls `make` without the GIL. `callbacks` are progress, select and report. Ctrl-C, or an
/// exception from one of them, cancels it.
template <typename Make>
Engine tune(BuildOptions options, const nb::tuple& callbacks, Make make) {
  const nb::object progress = callbacks[0];
  options.selector = make_selector(callbacks[1], callbacks[2]);
  std::exception_ptr interruption;
  options.progress = [&](const Progress& state) {
    const nb::gil_scoped_acquire locked;
    if (interruption) return false;
    try {
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
      return progress.is_none() || progress(state.stage, state.done, state.total).ptr() != Py_False;
    } catch (const nb::python_error&) {
      interruption = std::current_exception();
      return false;
    }
  };
  std::optional<Engine> engine;
  try {
    const nb::gil_scoped_release unlocked;
    engine = make(options);
  } catch (const Error&) {
    if (!interruption) throw;
  }
  if (interruption) std::rethrow_exception(interruption);
  return *engine;
}

nb::list describe(const std::vector<TensorInfo>& tensors) {
  nb::list result;
  for (const TensorInfo& tensor : tensors) {
    nb::list shape;
    for (const DimInfo& dim : tensor.shape) {
      shape.append(nb::make_tuple(lenient_text(dim.name), dim.min, dim.opt, dim.max));
    }
    result.append(nb::make_tuple(lenient_text(tensor.name), static_cast<int>(tensor.dtype), shape,
                                 tensor.ranked, tensor.sequence, tensor.optional));
  }
  return result;
}

void bind_buffers(nb::module_& module) {
  nb::class_<Buffer>(module, "Buffer", nb::type_slots(buffer_slots()))
      .def("__init__",
           [](Buffer* self, uintptr_t address, int dtype, std::vector<int64_t> shape,
              nb::object owner) {
             auto* data = reinterpret_cast<void*>(address);
             new (self) Buffer{Tensor::view(data, static_cast<DType>(dtype), std::move(shape)),
                               std::move(owner)};
           })
      .def_static("on_gpu",
                  [](uintptr_t address, int dtype, std::vector<int64_t> shape, int ordinal) {
                    const Device device = unlocked([&] { return logical_device("cuda", ordinal); });
                    return Buffer{Tensor::view(reinterpret_cast<void*>(address),
                                               static_cast<DType>(dtype), std::move(shape), device),
                                  {}};
                  })
      .def_prop_ro(
          "address",
          [](const Buffer& self) { return reinterpret_cast<uintptr_t>(self.tensor.data()); })
      .def_static("from_strings",
                  [](const std::vector<nb::bytes>& strings, std::vector<int64_t> shape) {
                    Tensor tensor(DType::string, std::move(shape));
                    for (int64_t i = 0; i < tensor.size(); ++i) {
                      tensor.data<std::string>()[i].assign(strings.at(i).c_str(),
                                                           strings[i].size());
                    }
                    return Buffer{tensor, {}};
                  })
      .def("strings",
           [](const Buffer& self) {
             nb::list all;
             for (int64_t i = 0; self.tensor.dtype() == DType::string && i < self.tensor.size();
                  ++i) {
               const std::string& text = self.tensor.data<std::string>()[i];
               all.append(nb::bytes(text.data(), text.size()));
             }
             return all;
           })
      .def_prop_ro("dtype",
                   [](const Buffer& self) { return static_cast<int>(self.tensor.dtype()); })
      .def_prop_ro("shape", [](const Buffer& self) { return self.tensor.shape(); })
      .def_prop_ro("device", [](const Buffer& self) { return self.tensor.device().id(); })
      .def_static("from_capsule",
                  [](const nb::capsule& capsule, bool writable) {
                    std::vector<int64_t> strides;
                    Buffer buffer = from_capsule(capsule, writable, &strides);
                    return nb::make_tuple(buffer, strides);
                  })
      .def_prop_ro("physical_index",
                   [](const Buffer& self) {
                     return unlocked([&] { return physical_index(self.tensor.device()); });
                   })
      .def("capsule", [](const Buffer& self) { return to_capsule(self.tensor); })
      .def("to_host", [](const Buffer& self) {
        const nb::gil_scoped_release unlocked;
        return Buffer{copy_to(self.tensor, Device{}), {}};
      });
}

void bind_engines(nb::module_& module) {
  nb::class_<BuildOptions>(module, "Options")
      .def(nb::init<>())
      .def_rw("device", &BuildOptions::device)
      .def_rw("threads", &BuildOptions::threads)
      .def_rw("memory_limit", &BuildOptions::memory_limit)
      .def_rw("timing_cache", &BuildOptions::timing_cache)
      .def_rw("effort", &BuildOptions::effort)
      .def_rw("time_limit", &BuildOptions::time_limit)
      .def_rw("require_cache", &BuildOptions::require_cache)
      .def_rw("retune", &BuildOptions::retune)
      .def_rw("tactics", &BuildOptions::tactics)
      .def_rw("tactic_sources", &BuildOptions::tactic_sources)
      .def_rw("deterministic", &BuildOptions::deterministic)
      .def_rw("workspace", &BuildOptions::workspace)
      .def_rw("precision", &BuildOptions::precision)
      .def_rw("hardware_compatible", &BuildOptions::hardware_compatible)
      .def_rw("feed", &BuildOptions::feed)
      .def_rw("data_folder", &BuildOptions::data_folder)
      .def_rw("calibration", &BuildOptions::calibration)
      .def_rw("save_calibration", &BuildOptions::save_calibration)
      .def_rw("tolerance", &BuildOptions::tolerance)
      .def("add_sample", &add_sample)
      .def("add_layer_precision",
           [](BuildOptions& self, const std::string& pattern, const std::string& precision) {
             self.layer_precisions.push_back({pattern, precision});
           })
      .def("add_profile", [](BuildOptions& self) { self.profiles.emplace_back(); })
      .def("add_shape",
           [](BuildOptions& self, const std::string& name, const std::vector<int64_t>& min,
              const std::vector<int64_t>& opt, const std::vector<int64_t>& max) {
             self.profiles.at(self.profiles.size() - 1)[name] = {min, opt, max};
           });

  nb::class_<Engine> engine(module, "Engine");
  engine.def_prop_ro("device", [](const Engine& self) { return self.device().id(); })
      .def_prop_ro("inputs", [](const Engine& self) { return describe(self.inputs()); })
      .def_prop_ro("outputs", [](const Engine& self) { return describe(self.outputs()); })
      .def("memory_stats", [](const Engine& self) { return python::describe(self.memory_stats()); })
      .def("trim", &Engine::trim, Unlocked())
      .def("save", &Engine::save, Unlocked())
      .def("inspect", &Engine::inspect, Unlocked())
      .def("pinning_policy", &Engine::pinning_policy, Unlocked());
  bind_runs(module, engine);

  using Path = std::filesystem::path;
  auto span_of = [](const nb::bytes& model) {
    return std::span(static_cast<const std::byte*>(model.data()), model.size());
  };
  module.def("build",
             [=](const nb::bytes& model, const BuildOptions& options, const nb::tuple& callbacks) {
               return tune(options, callbacks,
                           [bytes = span_of(model)](const auto& all) { return build(bytes, all); });
             });
  module.def("build",
             [](const Path& model, const BuildOptions& options, const nb::tuple& callbacks) {
               return tune(options, callbacks, [&](const auto& all) { return build(model, all); });
             });
  module.def("inspect", &inspect, Unlocked());
  module.def("load", [](const Path& path, const BuildOptions& options, const nb::tuple& callbacks) {
    return tune(options, callbacks, [&](const auto& all) { return load(path, all); });
  });
  module.def("refit", [=](const Path& path, const nb::bytes& model, const BuildOptions& options,
                          const nb::tuple& callbacks) {
    return tune(options, callbacks,
                [&, bytes = span_of(model)](const auto& all) { return refit(path, bytes, all); });
  });
  module.def("refit", [](const Path& path, const Path& model, const BuildOptions& options,
                         const nb::tuple& callbacks) {
    return tune(options, callbacks, [&](const auto& all) { return refit(path, model, all); });
  });
}

}  // namespace
}  // namespace tempra::python

NB_MODULE(_core, module) {
  using namespace tempra::python;
  nb::set_leak_warnings(false);  // An engine in a global variable is no fault of its user's.
  nb::register_exception_translator(translate_exception);
  bind_buffers(module);
  bind_engines(module);
  bind_process(module);
}
