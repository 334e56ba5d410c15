#ifndef ATTNPREP_KERNELS_OPS_ROTATE_QUERY_TASK_CUH_
#define ATTNPREP_KERNELS_OPS_ROTATE_QUERY_TASK_CUH_

#include "kernels/cuda/heads.cuh"
#include "kernels/cuda/row.cuh"
#include "kernels/ops/rotate_query/op.h"

namespace attnprep::kernels::cuda {

// One warp for each four heads.
struct RotateQueryTask : QueryTask<RotateQuery> {
  static constexpr int kLanes = KvRow::kRopeLanes;

  RotateQueryTask() = default;
  explicit RotateQueryTask(const Params& params)
      : QueryTask(params, params.heads, kWarpLanes / kLanes) {}

  ATTNPREP_HD void Assume(Assumptions& assumptions) {
    assumptions.Dense(p.positions);
    assumptions.Fp32(p.rope);
  }

  ATTNPREP_DEVICE void Run(const Context& context, uint32_t block) const {
    const auto [t, first] = groups.Of(block);
    if (t >= p.tokens) return;
    const int32_t head = first + Lane() / kLanes, place = Lane() % kLanes;
    const uint4* q = p.q.At<uint4>(t, head) + place;
    uint4* out = p.q_out.At<uint4>(t, head) + place;
    const int64_t position = p.positions[t];
    const uint4 packed = head < p.heads ? Read<uint4>(q) : uint4{};
    const Angles angles = KvRow::LoadAngles(p.rope, position);
    const bool covered = p.rope.Covers(position);
    const uint4 rotated = covered ? Rotated(packed, angles) : uint4{};
    if (head < p.heads) Write(out, rotated);
    const bool finite = AllOver<kLanes>(IsFinite(AmaxOfPair(LargestMagnitudes(rotated))));
    if ((finite & covered) || !p.live(t)) return;
    context.CountIf(!finite & (head < p.heads) & (place == 0), Fault::kNonFinite);
    context.CountIf(!covered & (head == 0) & (place == 0), Fault::kPosition);
  }
};

}  // namespace attnprep::kernels::cuda

#endif  // ATTNPREP_KERNELS_OPS_ROTATE_QUERY_TASK_CUH_
