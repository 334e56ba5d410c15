#ifndef ATTNPREP_CLIENT_INPROCESS_GPU_KEEPER_H_
#define ATTNPREP_CLIENT_INPROCESS_GPU_KEEPER_H_

#include "runtime/cuda/stream.h"

namespace attnprep::inprocess {

// Gives the thread back the GPU that was current when this was made. It keeps the driver's context
// and not the device's number, since setting a device that the thread never used would start one.
class GpuKeeper {
 public:
  explicit GpuKeeper(const v1::DeviceInfo& device)
      : keeps_(device.kind() == v1::DEVICE_KIND_CUDA && Current(kept_)) {}
  GpuKeeper(const GpuKeeper&) = delete;
  GpuKeeper& operator=(const GpuKeeper&) = delete;

  ~GpuKeeper() {
    CUcontext now = nullptr;
    if (!keeps_ || !Current(now) || now == kept_) return;
    static const auto kSet = Find<decltype(&cuCtxSetCurrent)>("cuCtxSetCurrent");
    if (kSet != nullptr) kSet(kept_);
  }

 private:
  // Null without a driver.
  template <typename Function>
  static Function Find(const char* name) {
    return reinterpret_cast<Function>(runtime::DriverFunction(name).value_or(nullptr));
  }

  static bool Current(CUcontext& context) {
    static const auto kGet = Find<decltype(&cuCtxGetCurrent)>("cuCtxGetCurrent");
    return kGet != nullptr && kGet(&context) == CUDA_SUCCESS;
  }

  CUcontext kept_ = nullptr;
  const bool keeps_;
};

}  // namespace attnprep::inprocess

#endif  // ATTNPREP_CLIENT_INPROCESS_GPU_KEEPER_H_
