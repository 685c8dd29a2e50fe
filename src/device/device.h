#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "device/allocator.h"
#include "tempra/devices.hpp"
#include "tempra/plugin.h"

namespace tempra::device {

/// A handle of a plugin's, with the function that ends it.
template <typename Handle>
using Owned = std::unique_ptr<Handle, void (*)(Handle*)>;

struct Tactic {
  std::string name;
  std::string source;
  uint32_t flags = 0;

  bool is_fallback() const { return (flags & TEMPRA_TACTIC_FALLBACK) != 0; }
};

/// `graph` must outlive the result.
tempra_region describe_region(std::string_view graph, uint32_t flags, int threads);

/// One device of a plugin. It lives as long as the process, and opens on first use.
class Device {
 public:
  Device(const tempra_plugin& api, int index);

  const tempra_plugin& api() const { return api_; }
  const tempra::Device& id() const { return id_; }
  const tempra_device_info& info() const { return info_; }
  /// Opens nothing. Until the device is open, its limit takes all of its memory to be free.
  DeviceInfo describe() const;
  /// "cuda:0 (NVIDIA H100)"
  std::string text() const;

  bool shares_host_memory() const { return (info_.flags & TEMPRA_DEVICE_HOST_MEMORY) != 0; }
  bool is_synchronous() const { return (info_.flags & TEMPRA_DEVICE_SYNCHRONOUS) != 0; }
  bool captures() const { return api_.begin_capture != nullptr; }
  bool pins() const { return api_.allocate_pinned != nullptr; }
  bool is_pinned(const void* address, uint64_t size) {
    return pins() && api_.is_pinned(handle(), address, size) != 0;
  }
  uint64_t aligned(uint64_t size) const {
    return (size + info_.alignment - 1) / info_.alignment * info_.alignment;
  }

  /// Throws the plugin's error unless `status` is 0.
  void check(int status) const;
  bool is_open() const { return open_; }
  tempra_device* handle();
  Allocator& allocator();

  std::vector<Tactic> list_tactics(const tempra_region& region);
  std::string compile(const tempra_region& region, const std::string& tactic);

  /// A new tensor in this device's memory. Where the device has no addresses, its `data()` is a
  /// token that only `locate` can read. With no account, it is the caller's.
  Tensor make_tensor(DType dtype, std::vector<int64_t> shape,
                     const std::shared_ptr<Account>& account = nullptr);
  /// The memory of a tensor that is on this device, and not empty.
  tempra_buffer locate(const Tensor& tensor);

 private:
  bool has_addresses() const {
    return (info_.flags & (TEMPRA_DEVICE_ADDRESSES | TEMPRA_DEVICE_HOST_MEMORY)) != 0;
  }

  const tempra_plugin& api_;
  tempra::Device id_;
  tempra_device_info info_{};
  std::mutex mutex_;
  std::atomic<bool> open_ = false;
  tempra_device* handle_ = nullptr;
  std::unique_ptr<Allocator> allocator_;
  std::shared_ptr<Account> caller_ = std::make_shared<Account>(Account{"the caller"});
  std::set<const void*> tokens_;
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
         std::string_view code);

  const tempra_kernel* handle() const { return handle_.get(); }
  Packing packing(size_t input) const;
  /// The input whose memory this output may have, or -1.
  int overwritable(size_t output) const { return device_.api().overwritable(handle(), output); }
  /// `from` has each input's host address, where it is a weight.
  void pack(size_t input, const void* const* from, void* to) const;

 private:
  Device& device_;
  Owned<tempra_kernel> handle_;
};

}  // namespace tempra::device
