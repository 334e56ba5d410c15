// Thread numbering and exchanges within a warp. Every lane must call the exchanges.
#ifndef ATTNPREP_KERNELS_CUDA_WARP_CUH_
#define ATTNPREP_KERNELS_CUDA_WARP_CUH_

#include <cuda_runtime.h>

#include <cstdint>

#include "kernels/cuda/memory.cuh"

namespace attnprep::kernels::cuda {

inline constexpr int kWarpLanes = 32;
inline constexpr uint32_t kAllLanes = ~0u;
// Most tasks' blocks. A warp then has a scheduler to itself when there are few.
inline constexpr int kBlockThreads = 4 * kWarpLanes;

ATTNPREP_DEVICE int Lane() { return threadIdx.x % kWarpLanes; }
ATTNPREP_DEVICE int Warp() { return threadIdx.x / kWarpLanes; }
// The compiler knows that a shuffle's result is the same in all lanes. What follows from it then
// runs once a warp, and later shuffles need no check for divergence.
ATTNPREP_DEVICE int UniformWarp() { return __shfl_sync(kAllLanes, Warp(), 0); }
ATTNPREP_DEVICE int32_t GridWarp(uint32_t block) {
  return block * (blockDim.x / kWarpLanes) + UniformWarp();
}

// Unlike fmaxf it keeps a NaN, so a row's largest magnitude also tells whether the row is finite.
ATTNPREP_DEVICE float MaxOrNan(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

// These three work on each aligned group of kLanes lanes.
template <int kLanes>
ATTNPREP_DEVICE float SumOver(float x) {
#pragma unroll
  for (int i = 1; i < kLanes; i *= 2) x += __shfl_xor_sync(kAllLanes, x, i);
  return x;
}

template <int kLanes>
ATTNPREP_DEVICE float MaxOver(float x) {
#pragma unroll
  for (int i = 1; i < kLanes; i *= 2) x = MaxOrNan(x, __shfl_xor_sync(kAllLanes, x, i));
  return x;
}

template <int kLanes>
ATTNPREP_DEVICE bool AllOver(bool condition) {
  const uint32_t failed = __ballot_sync(kAllLanes, !condition) >> (Lane() & -kLanes);
  return (failed & (kAllLanes >> (kWarpLanes - kLanes))) == 0;
}

// Of magnitudes, whose bits are ordered as they are, with NaN on top.
ATTNPREP_DEVICE float MaxOverWarp(float magnitude) {
  return __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(magnitude)));
}

template <typename T>
ATTNPREP_DEVICE T* FromLane(T* pointer, int lane) {
  return reinterpret_cast<T*>(__shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(pointer), lane));
}

}  // namespace attnprep::kernels::cuda

#endif  // ATTNPREP_KERNELS_CUDA_WARP_CUH_
