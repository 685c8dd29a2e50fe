// plugin.h as C++ classes: derive from these, throw Errors, and return make_plugin's table from
// tempra_plugin_entry. plugin.h states each method's contract.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ir/graph.h"
#include "tempra/plugin.h"
#include "tempra/settings.hpp"

namespace tempra::sdk {

using tempra::LogLevel;
void log(LogLevel level, const std::string& message);
std::string setting(const char* name);
bool setting_is_on(const char* name);
/// Nothing where it is unset.
std::optional<int64_t> setting_number(const char* name);
/// Writes generated source into the folder of the `dump` setting, if that is set.
void dump(const std::string& name, std::string_view text);

/// For devices whose handles are addresses.
inline void* address(tempra_buffer buffer) {
  return static_cast<char*>(buffer.handle) + buffer.offset;
}

struct Region {
  ir::Graph graph;
  bool tf32 = false;
  int threads = 1;
  bool portable = false;
  // For generated loop kernels. A back end may set them in a copy of its own.
  int most_threads = 1024;  ///< In a block; a power of two.
  int64_t most_blocks = 0;  ///< 0 for any number. CUDA's dialect alone has it.

  /// The place of `value` among the region's inputs, or -1.
  int input_index(ir::ValueId value) const;
  /// Whether `value` is an input that holds a weight.
  bool is_constant(ir::ValueId value) const;
};

struct Tactic {
  std::string name;
  std::string source;
  uint32_t flags = TEMPRA_TACTIC_CAPTURABLE | TEMPRA_TACTIC_DETERMINISTIC;
};

struct Interface {
  Interface() = default;
  Interface(const Interface&) = delete;
  Interface& operator=(const Interface&) = delete;
  virtual ~Interface() = default;
};

struct Event : Interface {
  virtual void wait() = 0;
  /// Both events are complete.
  virtual double microseconds_since(Event& earlier) = 0;
};

struct CapturedGraph : Interface {};

struct Device;

struct Stream : Interface {
  using Reserve = std::function<tempra_buffer(uint64_t size)>;

  virtual void copy(tempra_buffer to, tempra_buffer from, uint64_t size, int kind) = 0;
  virtual uint32_t take_fault() = 0;
  virtual std::unique_ptr<Event> make_event() = 0;
  virtual void record(Event& event) = 0;
  virtual void follow(Event& event) { event.wait(); }
  /// False where there is no native stream.
  virtual bool lend(void (* /*body*/)(void* user, void* native), void* /*user*/) { return false; }
  /// Null where there is none of that name.
  virtual void* lend_handle(std::string_view /*name*/, const Reserve& /*reserve*/) {
    return nullptr;
  }
  virtual bool is_captured() noexcept { return false; }
  virtual void mark_range(const char* /*name*/) noexcept {}
  virtual void note_arena(tempra_buffer /*arena*/, uint64_t /*size*/) {}
  // For a back end that has peers.
  virtual void copy_peer(tempra_buffer /*to*/, Device& /*source*/, tempra_buffer /*from*/,
                         uint64_t /*size*/) {}
  // For a back end that captures.
  virtual void begin_capture(uint32_t /*lanes*/) {}
  virtual void select_lane(uint32_t /*lane*/) noexcept {}
  virtual std::unique_ptr<CapturedGraph> end_capture() { return nullptr; }
  virtual void launch(CapturedGraph& /*graph*/) {}
};

/// A kernel at fixed sizes on one stream. Both outlive it.
struct Prepared : Interface {
  virtual uint64_t workspace() const { return 0; }
  virtual void launch(const tempra_launch& launch) = 0;
};

struct Packing {
  uint64_t size = 0;  ///< 0 where the kernel reads the constant input as it is.
  std::string name;
  uint64_t reads = 0;
};

/// The host address of each of a region's inputs that a packing may read.
using Weights = std::span<const void* const>;

struct Kernel : Interface {
  virtual Packing packing(uint32_t /*input*/) const { return {}; }
  virtual int overwritable(uint32_t /*output*/) const noexcept { return -1; }
  virtual void pack(uint32_t /*input*/, Weights /*from*/, void* /*to*/) const {}
  virtual std::unique_ptr<Prepared> prepare(Stream& stream,
                                            std::span<const int64_t> symbols) const = 0;
};

struct Device : Interface {
  virtual uint64_t memory_free() = 0;
  virtual void* allocate(uint64_t size) = 0;
  virtual void release(void* handle) = 0;
  /// Gives the settings that it has read back.
  virtual std::map<std::string, uint64_t> configure() { return {}; }
  // For a back end that manages memory.
  virtual void* allocate_managed(uint64_t /*size*/, uint64_t /*prefetch*/) { return nullptr; }
  // For a back end that pins.
  virtual void* allocate_pinned(uint64_t /*size*/) { return nullptr; }
  virtual void release_pinned(void* /*address*/) {}
  virtual bool is_pinned(const void* /*address*/, uint64_t /*size*/) noexcept { return false; }
  virtual std::unique_ptr<Stream> make_stream(std::optional<void*> native, int threads) = 0;
  virtual std::vector<Tactic> list_tactics(const Region& region) = 0;
  virtual std::string compile(const Region& region, std::string_view tactic) = 0;
  /// The region outlives the kernel.
  virtual std::unique_ptr<Kernel> load(const Region& region, std::string_view tactic,
                                       std::string_view code) = 0;
};

struct DeviceDescription {
  std::string name;
  std::string vendor;
  std::string architecture;
  std::string libraries;
  uint32_t flags = 0;
  int rank = 0;
  int compute_units = 1;
  int numa_node = -1;
  int max_layers = 1;
  uint64_t alignment = 64;
  uint64_t memory_total = 0;
  uint64_t pitch_alignment = 0;
  std::string uuid = {};
  std::string pci_id = {};
  std::string family = {};
};

struct LibraryDescription {
  std::string name;
  std::string version;
  std::string path;
  std::string problem = {};
};

struct Backend : Interface {
  /// Called once. Throws the reason where there is no device.
  virtual std::vector<DeviceDescription> describe_devices() = 0;
  virtual std::unique_ptr<Device> open(int index) = 0;
  virtual std::vector<LibraryDescription> describe_libraries() { return {}; }
  virtual int current_device() { return -1; }
  virtual std::optional<uint64_t> memory_free(int /*index*/) { return std::nullopt; }
  virtual bool manages() const { return false; }
  virtual bool has_peers() const { return false; }
  virtual bool captures() const { return false; }
  virtual bool pins() const { return false; }
};

/// The plugin's table. The back end and its devices are never destroyed: drivers may be gone by
/// the time that static destructors run.
const tempra_plugin* make_plugin(const tempra_host* host, const char* kind,
                                 std::unique_ptr<Backend> backend);

}  // namespace tempra::sdk
