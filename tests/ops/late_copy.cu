#include <cuda_runtime.h>

#include "tests/ops/late_copy.h"

namespace attnprep::tests {
namespace {

__global__ void CopyLate(const LateCopy* copies) {
  asm volatile("griddepcontrol.launch_dependents;");
  // Long enough for the host to launch the next kernel, and for that to read all it dares to.
  constexpr long long kCycles = 400'000;
  for (const long long start = clock64(); clock64() - start < kCycles;) __nanosleep(1000);
  const LateCopy copy = copies[blockIdx.x];
  for (size_t i = threadIdx.x; i < copy.bytes / 16; i += blockDim.x)
    static_cast<uint4*>(copy.to)[i] = static_cast<const uint4*>(copy.from)[i];
  if (const size_t i = copy.bytes / 16 * 16 + threadIdx.x; i < copy.bytes)
    static_cast<char*>(copy.to)[i] = static_cast<const char*>(copy.from)[i];
}

}  // namespace

int LaunchLateCopies(const LateCopy* copies, int count) {
  CopyLate<<<count, 256>>>(copies);
  return cudaGetLastError();
}

}  // namespace attnprep::tests
