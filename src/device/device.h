#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "device/allocator.h"
#include "device/choice.h"
#include "tempra/devices.hpp"
#include "tempra/plugin.h"

namespace tempra::ir {
struct Graph;
}

namespace tempra::device {

/// A handle of a plugin's, with the function that ends it.
template <typename Handle>
using Owned = std::unique_ptr<Handle, void (*)(Handle*)>;

/// Tempra's own flag for a tactic that is neither "own" nor "generated".
constexpr uint32_t kLibraryTactic = uint32_t{1} << 31;

struct Tactic {
  std::string name;
  std::string source;
  uint32_t flags = 0;

  bool is_fallback() const { return (flags & TEMPRA_TACTIC_FALLBACK) != 0; }
};

/// `graph` must outlive the result.
tempra_region describe_region(std::string_view graph, uint32_t flags, int threads);

std::string last_error(const tempra_plugin& api);

/// One of a plugin's devices, which logical devices stand for. Only Device changes it.
struct Hardware {
  Hardware(const tempra_plugin& api, int index);

  const tempra_plugin& api;
  const int index;
  tempra_device_info info{};

  std::recursive_mutex mutex;  // Guards the rest.
  tempra_device* handle = nullptr;
  bool open = false;
  uint64_t free_at_start = 0;
  std::optional<tempra_buffer> nothing;
  std::map<std::string, uint64_t> limits;
  std::once_flag told_of_node;
};

/// A logical device. It lives as long as the process, and opens on first use.
class Device {
 public:
  /// A virtual device has a `share` of memory, and those of its hardware have `all_shares`.
  Device(Hardware& hardware, int index, uint64_t share, uint64_t all_shares);

  const tempra_plugin& api() const { return hardware_.api; }
  const tempra::Device& id() const { return id_; }
  const tempra_device_info& info() const { return info_; }
  int physical_index() const { return hardware_.index; }
  /// Whether each can use the other's memory as its own.
  bool is_one_with(const Device& other) const { return &hardware_ == &other.hardware_; }
  /// Opens nothing.
  DeviceInfo describe() const;
  Present present() const;
  /// "cuda:0 (NVIDIA H100)"
  std::string text() const;
  /// 0 where it is unknown, with one line in the log.
  int numa_node() const;
  std::optional<uint64_t> memory_free() const;
  Capacity capacity(uint64_t free) const;

  bool shares_host_memory() const { return (info_.flags & TEMPRA_DEVICE_HOST_MEMORY) != 0; }
  bool is_synchronous() const { return (info_.flags & TEMPRA_DEVICE_SYNCHRONOUS) != 0; }
  bool captures() const { return api().begin_capture != nullptr; }
  bool pins() const { return api().allocate_pinned != nullptr; }
  bool is_pinned(const void* address, uint64_t size) {
    return pins() && api().is_pinned(handle(), address, size) != 0;
  }
  uint64_t aligned(uint64_t size) const {
    return (size + info_.alignment - 1) / info_.alignment * info_.alignment;
  }

  /// Throws the plugin's error unless `status` is 0.
  void check(int status) const;
  std::string last_error() const { return device::last_error(api()); }
  bool is_open() const { return open_; }
  tempra_device* handle();
  Allocator& allocator();
  /// Gives an open device the settings as they are now.
  void configure();
  /// A valid place for what is empty.
  tempra_buffer nothing();

  std::vector<Tactic> list_tactics(const tempra_region& region);
  std::string compile(const tempra_region& region, const std::string& tactic);

  /// A new tensor in this device's memory. Where the device has no addresses, its `data()` is a
  /// token that only `locate` can read. With no account, it is the caller's.
  Tensor make_tensor(DType dtype, std::vector<int64_t> shape,
                     const std::shared_ptr<Account>& account = nullptr);
  /// The memory of a tensor that is on this device, and not empty.
  tempra_buffer locate(const Tensor& tensor);
  bool has_addresses() const {
    return (info_.flags & (TEMPRA_DEVICE_ADDRESSES | TEMPRA_DEVICE_HOST_MEMORY)) != 0;
  }

 private:
  void open();

  Hardware& hardware_;
  const tempra_device_info& info_;
  const tempra::Device id_;
  const uint64_t share_;
  const uint64_t all_shares_;
  std::atomic<bool> open_ = false;
  std::unique_ptr<Allocator> allocator_;
  std::shared_ptr<Account> caller_ = std::make_shared<Account>(Account{"the caller"});
};

/// How a kernel wants a constant input, as plugin.h describes it.
struct Packing {
  uint64_t size = 0;  ///< 0 where the kernel reads the input as it is.
  std::string name;
  uint64_t reads = 0;
};

/// A tactic's code, loaded for one region. Any number of streams may use it.
class Kernel {
 public:
  Kernel(Device& device, const tempra_region& region, const std::string& tactic,
         std::string_view code, uint32_t tactic_flags = 0);

  /// The host, for a tactic of host_layers.h.
  Device& runs_on() const { return runs_on_; }
  /// The region of such a tactic; else null.
  const ir::Graph* host_region() const { return host_region_.get(); }
  bool calls_library() const { return calls_library_; }
  const tempra_kernel* handle() const { return handle_.get(); }
  Packing packing(size_t input) const;
  /// The input whose memory this output may have, or -1.
  int overwritable(size_t output) const {
    return host_region_ ? -1 : runs_on_.api().overwritable(handle(), output);
  }
  /// `from` has each input's host address, where it is a weight.
  void pack(size_t input, const void* const* from, void* to) const;

 private:
  Device& runs_on_;
  bool calls_library_;
  std::shared_ptr<const ir::Graph> host_region_;
  Owned<tempra_kernel> handle_;
};

}  // namespace tempra::device
