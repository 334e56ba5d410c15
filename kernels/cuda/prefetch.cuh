// Bringing into L2 what a later link of a chain of loads will read.
#ifndef ATTNPREP_KERNELS_CUDA_PREFETCH_CUH_
#define ATTNPREP_KERNELS_CUDA_PREFETCH_CUH_

#include "kernels/common/arguments.h"
#include "kernels/cuda/warp.cuh"

namespace attnprep::kernels::cuda {

// The whole warp calls these.
ATTNPREP_DEVICE void PrefetchLines(const void* from, int32_t bytes) {
  constexpr int kLine = 128;
#pragma unroll 1
  for (int32_t at = Lane() * kLine; at < bytes; at += kWarpLanes * kLine)
    Prefetch(static_cast<const std::byte*>(from) + at);
}
ATTNPREP_DEVICE void PrefetchFloats(const Floats& floats, int32_t count) {
  if (floats.data) PrefetchLines(floats.data, count * (floats.bf16 ? 2 : 4));
}
ATTNPREP_DEVICE void PrefetchAngles(const RopeTable& rope, int64_t position) {
  if (rope.Covers(position)) PrefetchFloats(rope.At(position), kRopeWidth);
}

// The first of a launch's workers each bring a run of every per-token vector, for all later ones.
template <typename... T>
ATTNPREP_DEVICE void PrefetchRun(uint32_t worker, const Vector<T>&... vectors) {
  constexpr uint32_t kRun = 16, kStep = 4;  // A sector holds kStep of the widest elements.
  const uint32_t t = worker * kRun + Lane() * kStep;
  if (Lane() >= kRun / kStep) return;
  ((t < vectors.size ? Prefetch(&vectors[t]) : void()), ...);
}

template <typename... T>
ATTNPREP_DEVICE void PrefetchVectors(const Vector<T>&... vectors) {
  constexpr int32_t kAtMost = 1024;
  (PrefetchLines(vectors.data,
                 vectors.stride == sizeof(T) ? Min(vectors.size, kAtMost) * sizeof(T) : 0),
   ...);
}

}  // namespace attnprep::kernels::cuda

#endif  // ATTNPREP_KERNELS_CUDA_PREFETCH_CUH_
