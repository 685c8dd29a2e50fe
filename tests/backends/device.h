// A back end's first device, reached through the C ABI alone.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "tempra/plugin.h"

namespace tempra::test {

/// The host threads that each stream is given: an odd number, so that work splits unevenly.
constexpr int kThreads = 3;

struct Plugin {
  const tempra_plugin* api = nullptr;
  std::string absent;  ///< Why there is nothing to test, or empty.
  std::string broken;  ///< Why a plugin that is there did not load, or empty.
};

/// Loads ../lib/libtempra-<kind>.so, from this program's folder. It opens no device.
Plugin find_plugin(const std::string& kind);

struct OpenDevice {
  const tempra_plugin* api = nullptr;
  tempra_device* device = nullptr;
  tempra_device_info info{};

  /// Throws an Error with the plugin's message unless `status` is 0.
  void check(int status) const;
};

/// Opens the device on first use. Only one thread may call this.
const OpenDevice& open_device(const tempra_plugin* api);

/// Owns one of the ABI's handles.
template <typename T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

class Stream {
 public:
  explicit Stream(const OpenDevice& device);

  const OpenDevice& device() const { return device_; }
  tempra_stream* get() const { return stream_.get(); }
  void wait() const;
  void write(tempra_buffer to, std::string_view bytes) const;
  std::string read(tempra_buffer from, size_t size) const;

 private:
  const OpenDevice& device_;
  Owned<tempra_stream> stream_;
};

/// Device memory with guard bytes hard against both ends. They are NaN in every float type, so a
/// stray read shows in the result.
class GuardedBuffer {
 public:
  /// `fenced` asks for an unreadable page in place of the rear guard, where the memory is the
  /// host's. The buffer is then aligned only as far as its size is.
  GuardedBuffer(const Stream& stream, std::string_view bytes, bool fenced = false);
  GuardedBuffer(const GuardedBuffer&) = delete;
  GuardedBuffer& operator=(const GuardedBuffer&) = delete;
  ~GuardedBuffer();

  tempra_buffer get() const { return {handle_, front_}; }
  void fill(char byte) const;
  /// The contents. Throws if a guard has changed; `what` names the buffer.
  std::string read(std::string_view what) const;

 private:
  const Stream& stream_;
  size_t size_;
  size_t front_;
  size_t rear_;
  void* handle_ = nullptr;
};

}  // namespace tempra::test
