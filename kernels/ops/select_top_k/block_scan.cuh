// Prefix sums over a block, with one barrier each. All of its threads call them together.
#ifndef ATTNPREP_KERNELS_OPS_SELECT_TOP_K_BLOCK_SCAN_CUH_
#define ATTNPREP_KERNELS_OPS_SELECT_TOP_K_BLOCK_SCAN_CUH_

#include "kernels/cuda/warp.cuh"

namespace attnprep::kernels::cuda {

// More warps would only repeat the work between barriers, and share the schedulers for it.
inline constexpr int kSelectThreads = 256;

// Over this lane and the lower ones.
ATTNPREP_DEVICE uint32_t SumThroughLane(uint32_t value) {
#pragma unroll
  for (int step = 1; step < kWarpLanes; step *= 2) {
    // The shuffle's own predicate spares a comparison and a select.
    asm volatile(
        "{ .reg .pred p; .reg .u32 lower; shfl.sync.up.b32 lower|p, %0, %1, 0, -1;"
        "  @p add.u32 %0, %0, lower; }"
        : "+r"(value)
        : "r"(step));
  }
  return value;
}

class BlockScan {
 public:
  static constexpr int kWarps = kSelectThreads / kWarpLanes;
  // A warp can be at most one sum ahead of another, so two rows are enough.
  using Shared = uint32_t[2][kWarps];

  struct Sums {
    uint32_t before;  // Of the lower threads or warps.
    uint32_t total;
  };

  ATTNPREP_DEVICE explicit BlockScan(Shared& shared) : shared_(shared) {}

  ATTNPREP_DEVICE Sums OfThreads(uint32_t value) {
    const uint32_t through = SumThroughLane(value);
    const Sums warps = OfWarps(through);
    return {warps.before + through - value, warps.total};
  }

  // A warp's value is that of its last lane.
  ATTNPREP_DEVICE Sums OfWarps(uint32_t value) {
    uint32_t* warps = shared_[row_ ^= 1];
    if (Lane() == kWarpLanes - 1) warps[Warp()] = value;
    __syncthreads();
    const uint32_t warp = Lane() < kWarps ? warps[Lane()] : 0;
    return {__reduce_add_sync(kAllLanes, Lane() < Warp() ? warp : 0),
            __reduce_add_sync(kAllLanes, warp)};
  }

 private:
  Shared& shared_;
  uint32_t row_ = 0;
};

}  // namespace attnprep::kernels::cuda

#endif  // ATTNPREP_KERNELS_OPS_SELECT_TOP_K_BLOCK_SCAN_CUH_
