#include "process.h"

#include <dlfcn.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "dlpack.h"
#include "tempra/tempra.hpp"

namespace tempra::python {
namespace {

nb::dict describe(const DeviceInfo& info) {
  nb::dict device;
  device["id"] = info.device.id();
  device["kind"] = info.device.kind;
  device["name"] = lenient_text(info.name);
  device["vendor"] = lenient_text(info.vendor);
  device["architecture"] = lenient_text(info.architecture);
  device["compute_units"] = info.compute_units;
  device["memory_total"] = info.memory_total;
  device["memory_limit"] = info.memory_limit;
  device["numa_node"] = info.numa_node;
  device["libraries"] = info.libraries;
  device["physical_index"] = info.physical_index;
  device["uuid"] = lenient_text(info.uuid);
  device["pci_id"] = lenient_text(info.pci_id);
  device["family"] = lenient_text(info.family);
  device["memory_free"] = info.memory_free;
  device["alignment"] = info.alignment;
  device["pitch_alignment"] = info.pitch_alignment;
  device["limits"] = info.limits;
  return device;
}

nb::dict texts(std::initializer_list<std::pair<const char*, std::string_view>> fields) {
  nb::dict result;
  for (const auto& [key, text] : fields) result[key] = lenient_text(text);
  return result;
}

nb::dict describe(const BackendInfo& info) {
  nb::dict backend = texts({{"kind", info.kind}, {"path", info.path}, {"problem", info.problem}});
  nb::list libraries;
  for (const LibraryInfo& it : info.libraries) {
    libraries.append(texts(
        {{"name", it.name}, {"version", it.version}, {"path", it.path}, {"problem", it.problem}}));
  }
  backend["libraries"] = libraries;
  return backend;
}

nb::dict describe(const PluginCheck& check) {
  constexpr const char* kOutcomes[] = {"passed", "skipped", "failed"};
  return texts({{"name", check.name},
                {"outcome", kOutcomes[static_cast<int>(check.outcome)]},
                {"detail", check.detail}});
}

nb::dict describe(const SettingInfo& it) {
  return texts({{"name", it.name},
                {"value", it.value},
                {"source", it.source},
                {"description", it.description}});
}

template <typename Call>
nb::list describe_each(Call call) {
  nb::list result;
  for (const auto& item : unlocked(call)) result.append(describe(item));
  return result;
}

void set_callback(const nb::object& callback) {
  if (callback.is_none()) return set_log_callback({});
  set_log_callback([held = share(callback)](LogLevel level, std::string_view message) {
    constexpr const char* kLevels[] = {"error", "warning", "info", "debug"};
    const nb::gil_scoped_acquire locked;
    const nb::error_scope pending;  // A destructor may log while an exception is on its way.
    try {
      (*held)(kLevels[static_cast<int>(level)], lenient_text(message));
    } catch (nb::python_error& error) {
      error.discard_as_unraisable(*held);
    }
  });
}

void bind_memory(nb::module_& module) {
  using Strides = const std::vector<int64_t>&;
  module.def("memory_stats", [](const std::string& device) {
    return python::describe(unlocked(
        [&] { return device.empty() ? memory_stats() : memory_stats(Device::parse(device)); }));
  });
  module.def("trim", &trim, Unlocked());
  module.def("copy",
             [](const Buffer& to, Strides to_strides, const Buffer& from, Strides from_strides) {
               const nb::gil_scoped_release released;
               wait_for_default_stream(to.tensor.device());
               wait_for_default_stream(from.tensor.device());
               copy(to.tensor, from.tensor, to_strides, from_strides);
             });
  module.def("copy_to", [](const Buffer& from, Strides strides, const std::string& device) {
    const Tensor& source = from.tensor;
    return Buffer{unlocked([&] {
                    wait_for_default_stream(source.device());
                    return copy_to(source, Device::parse(device), strides);
                  }),
                  {}};
  });
}

}  // namespace

nb::dict describe(const MemoryStats& statistics) {
  nb::dict result;
  result["in_use"] = statistics.in_use;
  result["peak"] = statistics.peak;
  result["reserved"] = statistics.reserved;
  result["count"] = statistics.count;
  result["largest"] = statistics.largest;
  result["limit"] = statistics.limit;
  result["external"] = statistics.external;
  return result;
}

void bind_process(nb::module_& module) {
  module.def("version", &version);
  module.def("load_operators", &load_operators);
  module.def("parse_size", &parse_size);
  module.def("set_setting", &set_setting, Unlocked());
  module.def("set_log_callback", &set_callback, nb::arg("callback").none());
  module.def("tracking_report", &tracking_report, Unlocked());
  module.def("settings", [] { return describe_each(settings); });
  module.def("devices", [] { return describe_each(devices); });
  module.def("backends", [] { return describe_each(backends); });
  module.def("check_plugin", [](const std::filesystem::path& plugin) {
    return describe_each([&] { return check_plugin(plugin); });
  });
  module.def("library_path", [] {
    Dl_info library{};
    dladdr(reinterpret_cast<void*>(&version), &library);
    return std::filesystem::path(library.dli_fname);
  });
  bind_memory(module);
}

}  // namespace tempra::python
