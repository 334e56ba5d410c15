#include "kernels/cuda/specialized.cuh"
#include "kernels/ops/compressed_slots/op.h"

namespace attnprep::kernels::cuda {
namespace {

// One thread for each token.
struct CompressedSlotsTask : Task<CompressedSlots> {
  explicit CompressedSlotsTask(const Params& params)
      : Task{.blocks = static_cast<uint32_t>(CeilDiv(params.out.size, kThreads)), .p = params} {}

  ATTNPREP_HD void Assume(Assumptions& assumptions) {
    assumptions.Dense(p.positions, p.requests, p.live.flags, p.live.slots, p.out);
    assumptions.Direct(p.table);
  }

  ATTNPREP_DEVICE void Run(const Context& context, uint32_t block) const {
    const int32_t t = block * kThreads + threadIdx.x;
    if (t < p.out.size) p.out[t] = p.SlotOf(t, context);
  }
};

}  // namespace

int Launch(const CompressedSlots& p, const LaunchTarget& to) {
  return LaunchSpecializedOrGeneral(to, CompressedSlotsTask(p));
}

}  // namespace attnprep::kernels::cuda
