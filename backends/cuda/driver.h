// The CUDA driver API, and streams on top of it.
#pragma once

#include <cuda.h>

#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "cuda/library.h"
#include "sdk/backend.h"

namespace tempra::cuda {

struct Driver : Library {
  Driver();
  /// The latest CUDA that it supports.
  Version version() const;

  TEMPRA_IMPORT(cuInit)
  TEMPRA_IMPORT(cuDriverGetVersion)
  TEMPRA_IMPORT(cuGetErrorString)
  TEMPRA_IMPORT(cuDeviceGetCount)
  TEMPRA_IMPORT(cuDeviceGet)
  TEMPRA_IMPORT(cuDeviceGetName)
  TEMPRA_IMPORT(cuDeviceGetAttribute)
  TEMPRA_IMPORT(cuDeviceTotalMem)
  TEMPRA_IMPORT(cuDevicePrimaryCtxRetain)
  TEMPRA_IMPORT(cuDeviceGetUuid)
  TEMPRA_IMPORT(cuDeviceGetPCIBusId)
  TEMPRA_IMPORT(cuDeviceCanAccessPeer)
  TEMPRA_IMPORT(cuDevicePrimaryCtxGetState)
  TEMPRA_IMPORT(cuDevicePrimaryCtxSetFlags)
  TEMPRA_IMPORT(cuCtxGetDevice)
  TEMPRA_IMPORT(cuCtxGetLimit)
  TEMPRA_IMPORT(cuCtxSetLimit)
  TEMPRA_IMPORT(cuCtxEnablePeerAccess)
  TEMPRA_IMPORT(cuCtxPushCurrent)
  TEMPRA_IMPORT(cuCtxPopCurrent)
  TEMPRA_IMPORT(cuMemGetInfo)
  TEMPRA_IMPORT(cuMemAlloc)
  TEMPRA_IMPORT(cuMemAllocManaged)
  TEMPRA_IMPORT(cuMemPrefetchAsync)
  TEMPRA_IMPORT(cuMemcpyPeerAsync)
  TEMPRA_IMPORT(cuMemFree)
  TEMPRA_IMPORT(cuMemHostAlloc)
  TEMPRA_IMPORT(cuMemFreeHost)
  TEMPRA_IMPORT(cuMemcpyAsync)
  TEMPRA_IMPORT(cuPointerGetAttributes)
  TEMPRA_IMPORT(cuStreamCreate)
  TEMPRA_IMPORT(cuStreamDestroy)
  TEMPRA_IMPORT(cuStreamWaitEvent)
  TEMPRA_IMPORT(cuStreamSynchronize)
  TEMPRA_IMPORT(cuStreamGetAttribute)
  TEMPRA_IMPORT(cuStreamSetAttribute)
  TEMPRA_IMPORT(cuThreadExchangeStreamCaptureMode)
  TEMPRA_IMPORT(cuStreamIsCapturing)
  TEMPRA_IMPORT(cuStreamBeginCapture)
  TEMPRA_IMPORT(cuStreamEndCapture)
  TEMPRA_IMPORT(cuGraphInstantiateWithFlags)
  TEMPRA_IMPORT(cuGraphLaunch)
  TEMPRA_IMPORT(cuGraphDestroy)
  TEMPRA_IMPORT(cuGraphExecDestroy)
  TEMPRA_IMPORT(cuEventCreate)
  TEMPRA_IMPORT(cuEventRecord)
  TEMPRA_IMPORT(cuEventSynchronize)
  TEMPRA_IMPORT(cuEventElapsedTime)
  TEMPRA_IMPORT(cuEventDestroy)
  TEMPRA_IMPORT(cuModuleLoadData)
  TEMPRA_IMPORT(cuModuleUnload)
  TEMPRA_IMPORT(cuModuleGetFunction)
  TEMPRA_IMPORT(cuFuncSetAttribute)
  TEMPRA_IMPORT(cuLaunchKernelEx)
  TEMPRA_IMPORT(cuTensorMapEncodeTiled)
  TEMPRA_IMPORT(cuTensorMapEncodeIm2col)
};

/// Throws where there is no driver.
const Driver& driver();
void check(CUresult result, std::string_view action);
int attribute(CUdevice device, CUdevice_attribute name);

/// Makes a context current while it lives, and then restores the caller's.
class Scope {
 public:
  explicit Scope(CUcontext context) noexcept;
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;
  ~Scope();

 private:
  bool pushed_;  // Where it failed, the calls that follow report why.
};

/// A Scope in which to allocate, free or wait. CUDA would otherwise refuse that, and spoil the
/// graph, while any caller captures a stream in its global mode.
class SetupScope : Scope {
 public:
  explicit SetupScope(CUcontext context) noexcept : Scope(context) { exchange(); }
  ~SetupScope() { exchange(); }

 private:
  void exchange() { driver().cuThreadExchangeStreamCaptureMode(&mode_); }

  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

/// What a stream needs to know of another device.
struct Peer : sdk::Device {
  CUdevice device = 0;
  CUcontext context = nullptr;
};

/// Owns a handle, and destroys it within its context.
template <typename Handle, typename Destroy>
std::shared_ptr<Handle> own(CUcontext context, Handle* handle, Destroy destroy) {
  return {handle, [=](Handle* dying) {
            SetupScope scope(context);
            destroy(dying);
          }};
}

class Stream : public sdk::Stream {
 public:
  Stream(const Peer& device, std::optional<void*> native);

  CUcontext context() const { return context_; }
  /// Where launches go now.
  CUstream get() const { return capturing_ > 0 ? lanes_[lane_].stream.get() : stream_; }
  /// Host memory that kernels can write.
  uint32_t* fault() const { return fault_.get(); }

  void copy(tempra_buffer to, tempra_buffer from, uint64_t size, int kind) override;
  uint32_t take_fault() override;
  std::unique_ptr<sdk::Event> make_event() override;
  void record(sdk::Event& event) override;
  void follow(sdk::Event& event) override;
  bool lend(void (*body)(void* user, void* native), void* user) override;
  void* lend_handle(std::string_view name, const Reserve& reserve) override;
  bool is_captured() noexcept override;
  void mark_range(const char* name) noexcept override;
  void note_arena(tempra_buffer arena, uint64_t size) override;
  void copy_peer(tempra_buffer to, sdk::Device& source, tempra_buffer from, uint64_t size) override;
  void begin_capture(uint32_t lanes) override;
  void select_lane(uint32_t lane) noexcept override { lane_ = lane; }
  std::unique_ptr<sdk::CapturedGraph> end_capture() override;
  void launch(sdk::CapturedGraph& graph) override;

 private:
  struct Lane {
    std::shared_ptr<CUstream_st> stream;
    std::shared_ptr<CUevent_st> mark;  // For the fork and the join of a capture.
  };

  void add_lane();
  void set_window(CUstream stream) const;
  CUresult link(uint32_t from, uint32_t to) const;

  CUdevice device_;
  CUcontext context_;
  // Graphs are captured on streams of our own, since a caller's may be CUDA's default stream.
  std::vector<Lane> lanes_;
  CUstream stream_ = nullptr;
  std::shared_ptr<uint32_t> fault_;
  uint32_t capturing_ = 0;  // The lanes of the capture that is open.
  uint32_t lane_ = 0;
  CUaccessPolicyWindow window_{};  // The part of the arena that persists in L2.

 public:
  /// See handles.h. They come last, so that they end before the stream does.
  struct {
    std::shared_ptr<void> cublas, cublaslt, cudnn, cusolver;
    uint32_t* constants = nullptr;
  } handles;
};

}  // namespace tempra::cuda
