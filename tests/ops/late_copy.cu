#include <cuda_runtime.h>

#include "tests/ops/late_copy.h"

namespace attnprep::tests {
namespace {

__device__ void Copy(void* to, const void* from, size_t bytes) {
  for (size_t i = threadIdx.x; i < bytes / 16; i += blockDim.x)
    static_cast<uint4*>(to)[i] = __ldcg(static_cast<const uint4*>(from) + i);
  if (const size_t i = bytes / 16 * 16 + threadIdx.x; i < bytes)
    static_cast<char*>(to)[i] = __ldcg(static_cast<const char*>(from) + i);
}

__global__ void CopyLate(const LateCopy* copies) {
  cudaTriggerProgrammaticLaunchCompletion();
  // Long enough for the host to launch the next kernels, and for those to read all they dare to.
  constexpr long long kCycles = 400'000;
  for (const long long start = clock64(); clock64() - start < kCycles;) __nanosleep(1000);
  const LateCopy copy = copies[blockIdx.x];
  Copy(copy.to, copy.from, copy.bytes);
}

__global__ void CopyBackEarly(const LateCopy* copies) {
  const LateCopy copy = copies[blockIdx.x];
  Copy(copy.from, copy.to, copy.bytes);
}

}  // namespace

int LaunchLateCopies(const LateCopy* copies, int count) {
  CopyLate<<<count, 256>>>(copies);
  return cudaGetLastError();
}

int LaunchEarlyCopiesBack(const LateCopy* copies, int count) {
  cudaLaunchAttribute early = {cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {
      .gridDim = static_cast<unsigned>(count), .blockDim = 256, .attrs = &early, .numAttrs = 1};
  return cudaLaunchKernelEx(&config, CopyBackEarly, copies);
}

}  // namespace attnprep::tests
