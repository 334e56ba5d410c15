#include "kernels/cuda/specialized.cuh"
#include "kernels/ops/block_window/op.h"

namespace attnprep::kernels::cuda {
namespace {

// One block of threads for each token. Every warp finds the token's block for itself.
struct BlockWindowTask : Task<BlockWindow> {
  static constexpr int kThreads = 6 * kWarpLanes;  // DSpark's rows.

  explicit BlockWindowTask(const Params& params)
      : Task{.blocks = static_cast<uint32_t>(params.tokens), .p = params} {}

  ATTNPREP_HD void Assume(Assumptions& assumptions) {
    assumptions.Dense(p.positions, p.requests, p.live.flags, p.live.slots, p.lengths);
    assumptions.Direct(p.table);
    p.table.page_rows.IsPowerOfTwo(assumptions);
  }

  ATTNPREP_DEVICE void Run(const Context& context, uint32_t t) const {
    constexpr int kSide = kWarpLanes / 2;  // The lower lanes look back, and the upper ones ahead.
    constexpr uint32_t kLower = (1 << kSide) - 1;
    BlockWindow::Block block = p.BlockAt(t, context);
    uint32_t open = kAllLanes;  // The lanes of the sides that have not ended.
#pragma unroll 1
    for (int32_t distance = 1 + Lane() % kSide; open != 0; distance += kSide) {
      const auto neighbour = p.NeighbourOf(t, block, Lane() < kSide ? -distance : distance);
      const uint32_t may_belong = __ballot_sync(kAllLanes, neighbour.may_belong) & open;
      // The ones below a side's first zero.
      const auto run = [](uint32_t bits) { return bits & ~(bits + 1); };
      const uint32_t back = run(may_belong & kLower), ahead = run(may_belong >> kSide);
      block.before += __popc(back);
      block.after += __popc(ahead);
      block.consecutive &=
          (__ballot_sync(kAllLanes, !neighbour.in_step) & (back | ahead << kSide)) == 0;
      open = (back == kLower ? kLower : 0) | (ahead == kLower ? ~kLower : 0);
    }
    p.WriteRow(t, block, threadIdx.x, kThreads, context);
  }
};

}  // namespace

int Launch(const BlockWindow& p, const LaunchTarget& to) {
  return LaunchSpecializedOrGeneral(to, BlockWindowTask(p));
}

}  // namespace attnprep::kernels::cuda
