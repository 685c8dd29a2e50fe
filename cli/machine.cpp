#include "machine.h"

#include "json.h"
#include "text.h"

namespace tempra::cli {
namespace {

Json describe(const DeviceInfo& info) {
  return {{"id", info.device.id()},
          {"kind", info.device.kind},
          {"name", info.name},
          {"vendor", info.vendor},
          {"architecture", info.architecture},
          {"compute_units", info.compute_units},
          {"memory_total", info.memory_total},
          {"memory_limit", info.memory_limit},
          {"numa_node", info.numa_node},
          {"libraries", info.libraries},
          {"physical_index", info.physical_index},
          {"uuid", info.uuid},
          {"pci_id", info.pci_id},
          {"family", info.family},
          {"memory_free", info.memory_free ? Json(*info.memory_free) : Json()},
          {"alignment", info.alignment},
          {"pitch_alignment", info.pitch_alignment},
          {"limits", info.limits}};
}

void print_backend(const BackendInfo& backend) {
  fmt::print("\n{}: {}{}\n", printable(backend.kind),
             backend.problem.empty() ? "" : "unavailable: ",
             printable(backend.problem.empty() ? "ready" : backend.problem));
  Table table = {{"  plugin", backend.path}};
  for (const LibraryInfo& library : backend.libraries) {
    if (!library.problem.empty() && library.problem == backend.problem) continue;
    table.push_back({"  " + library.name, library.problem.empty()
                                              ? library.version + " from " + library.path
                                              : "unusable: " + library.problem});
  }
  print_table(table);
}

}  // namespace

void print_devices(bool json) {
  Json list = Json::array();
  Table table = {{"id", "name", "architecture", "units", "memory", "free", "limit", "node", "pci"}};
  for (const DeviceInfo& info : devices()) {
    list.push_back(describe(info));
    table.push_back({info.device.id(), info.name, info.architecture,
                     std::to_string(info.compute_units), format_bytes(info.memory_total),
                     info.memory_free ? format_bytes(*info.memory_free) : "-",
                     format_bytes(info.memory_limit), std::to_string(info.numa_node),
                     info.pci_id.empty() ? "-" : info.pci_id});
  }
  json ? print_json(list) : print_table(table);
  for (const BackendInfo& backend : backends()) {
    if (!json) print_backend(backend);
    if (json && !backend.problem.empty()) {
      fmt::print(stderr, "{}: unavailable: {}\n", printable(backend.kind),
                 printable(backend.problem));
    }
  }
}

void print_checks(const std::vector<PluginCheck>& checks, bool json) {
  constexpr const char* kOutcomes[] = {"passed", "skipped", "failed"};
  Json list = Json::array();
  Table table;
  for (const PluginCheck& check : checks) {
    const char* outcome = kOutcomes[static_cast<int>(check.outcome)];
    list.push_back({{"name", check.name}, {"outcome", outcome}, {"detail", check.detail}});
    table.push_back({outcome, check.name, check.detail});
  }
  json ? print_json(list) : print_table(table);
}

void print_settings(bool json) {
  Json all = Json::object();
  Table table = {{"setting", "value", "source", "description"}};
  for (const SettingInfo& setting : settings()) {
    all[setting.name] = {
        {"value", setting.value}, {"source", setting.source}, {"description", setting.description}};
    table.push_back({setting.name, setting.value, setting.source, setting.description});
  }
  json ? print_json(all) : print_table(table);
}

}  // namespace tempra::cli
