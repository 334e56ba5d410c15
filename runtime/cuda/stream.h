// The CUDA device's streams and events, and its way to the driver. Internal to the runtime.
#ifndef ATTNPREP_RUNTIME_CUDA_STREAM_H_
#define ATTNPREP_RUNTIME_CUDA_STREAM_H_

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <memory>
#include <string_view>

#include "absl/status/statusor.h"
#include "runtime/device.h"

namespace attnprep::runtime {

// `what` names the call. Clears the thread's last error, so that no later launch reports it.
absl::Status CudaStatus(cudaError_t error, std::string_view what);

// The address of one of the driver's functions.
absl::StatusOr<void*> DriverFunction(const char* name);

// One GPU, and the driver's functions that the CUDA runtime lacks. They are looked up and not
// linked, so that the program starts where there is no driver.
struct Gpu {
  static absl::StatusOr<Gpu> Open(int ordinal);

  // Makes this the calling thread's GPU. A failure shows in the next CUDA call.
  void Use() const { cudaSetDevice(ordinal); }

  int ordinal;
  decltype(&cuStreamWriteValue32) write32;
  decltype(&cuStreamWriteValue64) write64;
  decltype(&cuStreamWaitValue32) wait32;
  decltype(&cuStreamWaitValue64) wait64;
  decltype(&cuMemGetAddressRange) address_range;
};

// `gpu` must outlive the result, which destroys the stream if it is `owned`.
std::unique_ptr<Stream> WrapCudaStream(const Gpu& gpu, cudaStream_t stream, bool owned);

// The result owns the event.
std::unique_ptr<Event> WrapCudaEvent(const Gpu& gpu, cudaEvent_t event);

}  // namespace attnprep::runtime

#endif  // ATTNPREP_RUNTIME_CUDA_STREAM_H_
