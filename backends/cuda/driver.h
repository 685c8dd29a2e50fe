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

  TEMPRA_IMPORT(cuInit)
  TEMPRA_IMPORT(cuDriverGetVersion)
  TEMPRA_IMPORT(cuGetErrorString)
  TEMPRA_IMPORT(cuDeviceGetCount)
  TEMPRA_IMPORT(cuDeviceGet)
  TEMPRA_IMPORT(cuDeviceGetName)
  TEMPRA_IMPORT(cuDeviceGetAttribute)
  TEMPRA_IMPORT(cuDeviceTotalMem)
  TEMPRA_IMPORT(cuDevicePrimaryCtxRetain)
  TEMPRA_IMPORT(cuCtxPushCurrent)
  TEMPRA_IMPORT(cuCtxPopCurrent)
  TEMPRA_IMPORT(cuMemGetInfo)
  TEMPRA_IMPORT(cuMemAlloc)
  TEMPRA_IMPORT(cuMemFree)
  TEMPRA_IMPORT(cuMemHostAlloc)
  TEMPRA_IMPORT(cuMemFreeHost)
  TEMPRA_IMPORT(cuMemcpyAsync)
  TEMPRA_IMPORT(cuPointerGetAttributes)
  TEMPRA_IMPORT(cuStreamCreate)
  TEMPRA_IMPORT(cuStreamDestroy)
  TEMPRA_IMPORT(cuStreamWaitEvent)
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

/// Owns a handle, and destroys it within its context.
template <typename Handle, typename Destroy>
std::shared_ptr<Handle> own(CUcontext context, Handle* handle, Destroy destroy) {
  return {handle, [=](Handle* dying) {
            Scope scope(context);
            destroy(dying);
          }};
}

class Stream : public sdk::Stream {
 public:
  Stream(CUcontext context, std::optional<void*> native);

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
  void begin_capture(uint32_t lanes) override;
  void select_lane(uint32_t lane) noexcept override { lane_ = lane; }
  std::unique_ptr<sdk::CapturedGraph> end_capture() override;
  void launch(sdk::CapturedGraph& graph) override;

  // The libraries' handles for this stream, which their tactics create on first use.
  std::shared_ptr<void> cublaslt;
  std::shared_ptr<void> cudnn;

 private:
  struct Lane {
    std::shared_ptr<CUstream_st> stream;
    std::shared_ptr<CUevent_st> mark;  // For the fork and the join of a capture.
  };

  void add_lane();
  CUresult link(uint32_t from, uint32_t to) const;

  CUcontext context_;
  // Graphs are captured on streams of our own, since a caller's may be CUDA's default stream.
  std::vector<Lane> lanes_;
  CUstream stream_ = nullptr;
  std::shared_ptr<uint32_t> fault_;
  uint32_t capturing_ = 0;  // The lanes of the capture that is open.
  uint32_t lane_ = 0;
};

}  // namespace tempra::cuda
