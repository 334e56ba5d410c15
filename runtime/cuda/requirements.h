// Says in one sentence why a driver or a card cannot be used.
#ifndef ATTNPREP_RUNTIME_CUDA_REQUIREMENTS_H_
#define ATTNPREP_RUNTIME_CUDA_REQUIREMENTS_H_

#include <cuda_runtime_api.h>

#include "absl/status/status.h"
#include "absl/strings/str_format.h"

namespace attnprep::runtime {

// `error` is cudaGetDeviceCount's, and `driver` cudaDriverGetVersion's, which is 0 without one.
// UNAVAILABLE means that there is no GPU, and not that one is there and unusable.
inline absl::Status CheckDriver(cudaError_t error, int driver) {
  if (error == cudaSuccess) return absl::OkStatus();
  if (driver == 0 || error == cudaErrorStubLibrary) {
    return absl::UnavailableError("there is no NVIDIA driver");
  }
  if (error == cudaErrorNoDevice) return absl::UnavailableError("the NVIDIA driver sees no GPU");
  if (error == cudaErrorInsufficientDriver) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "the NVIDIA driver supports CUDA %d.%d, but attnprep needs 13.0, from driver 580 on",
        driver / 1000, driver % 1000 / 10));
  }
  return absl::FailedPreconditionError(
      absl::StrFormat("the NVIDIA driver cannot be used: %s", cudaGetErrorString(error)));
}

// `loaded` is what loading the kernels on it gave.
inline absl::Status CheckCard(const cudaDeviceProp& card, cudaError_t loaded) {
  const bool too_old = card.major < 9;
  if (!too_old && loaded != cudaErrorNoKernelImageForDevice) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrFormat("the %s is sm_%d%d, %s", card.name, card.major, card.minor,
                      too_old ? "but attnprep needs Hopper (sm_90) or newer"
                              : "for which this build has no kernels"));
}

}  // namespace attnprep::runtime

#endif  // ATTNPREP_RUNTIME_CUDA_REQUIREMENTS_H_
