#include "kernels/cuda/specialized.cuh"
#include "kernels/ops/mask_empty_rows/op.h"

namespace attnprep::kernels::cuda {
namespace {

// A block looks at `each` tokens, and all its warps clear an empty one's heads. For few tokens,
// several blocks share them.
struct MaskEmptyRowsTask : Task<MaskEmptyRows> {
  static constexpr int kWarps = 8;
  static constexpr int kThreads = kWarps * kWarpLanes;
  static constexpr int kBlocks = 512;  // Roughly, where there is a choice.

  int32_t each;
  Divisor sharers;

  explicit MaskEmptyRowsTask(const Params& params)
      : Task{.p = params},
        each(std::min<int32_t>(CeilDiv(p.lengths.size, 2 * kBlocks), kWarpLanes)),
        sharers(p.attention.data ? std::clamp(kBlocks / 2 / p.lengths.size, 1, 8) : 1) {
    blocks = (CeilDiv(p.lengths.size, each) | 1) * sharers.value();
  }

  ATTNPREP_DEVICE void Run(const Context& context, uint32_t block) const {
    // A block's tokens are an odd distance apart, since empty ones come in runs or at even steps.
    const int32_t first = sharers.Quotient(block), apart = sharers.Quotient(blocks);
    const int32_t own = Lane() < each ? first + Lane() * apart : p.lengths.size;
    const int32_t warp = sharers.Remainder(block) * kWarps + UniformWarp();
    const int32_t warps = sharers.value() * kWarps;
    const int32_t length = p.lengths.Or(own, 1);
    context.CountIf((length < 0) & (warp == 0), Fault::kLength);
    for (uint32_t lanes = __ballot_sync(kAllLanes, length <= 0); lanes != 0; lanes &= lanes - 1) {
      const int32_t t = first + (__ffs(lanes) - 1) * apart;
#pragma unroll 1
      for (int32_t h = warp; p.attention.data && h < p.heads; h += warps) {
#pragma unroll 1
        for (int32_t at = 16 * Lane(); at < p.head_bytes; at += 16 * kWarpLanes)
          Write(p.attention.At(t, h) + at, uint4{});
      }
#pragma unroll 1
      for (int32_t h = warp * kWarpLanes + Lane(); p.lse.data && h < p.heads;
           h += warps * kWarpLanes)
        p.lse.At<float>(t)[h] = -INFINITY;
    }
  }
};

}  // namespace

int Launch(const MaskEmptyRows& p, const LaunchTarget& to) {
  return LaunchTasks(to, MaskEmptyRowsTask(p));
}

}  // namespace attnprep::kernels::cuda
