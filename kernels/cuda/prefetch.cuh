// What scouts (see launch.cuh) are made of.
#ifndef ATTNPREP_KERNELS_CUDA_PREFETCH_CUH_
#define ATTNPREP_KERNELS_CUDA_PREFETCH_CUH_

#include "kernels/arguments.h"
#include "kernels/cuda/warp.cuh"
#include "kernels/pages.h"

namespace attnprep::kernels::cuda {

inline constexpr int64_t kNoPosition = -1;

// Reads around L1, where a line could stay out of date after the kernel before has written it.
template <typename T>
ATTNPREP_DEVICE T Peek(const Vector<const T>& vector, int32_t i, T otherwise) {
  return i < vector.size ? __ldcg(&vector[i]) : otherwise;
}

// The slot of row `i` of `request`, or kNone.
ATTNPREP_DEVICE int32_t PeekSlot(const BlockTable& table, int32_t request, int64_t i) {
  const bool listed = IsPosition(i) & table.Has(request) & (table.Column(i) < table.width);
  const uint32_t page = listed ? __ldcg(table.Row(request) + table.Column(i)) : table.pages;
  return page < table.pages && !table.slot_map.data ? table.Slot(page, i) : kNone;
}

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

// Many tokens have no scouts. Instead the first of a launch's workers each bring a run of every
// per-token vector into L2 before the wait, for themselves and for all later ones.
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
