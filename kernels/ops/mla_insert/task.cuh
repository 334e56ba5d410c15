#ifndef ATTNPREP_KERNELS_OPS_MLA_INSERT_TASK_CUH_
#define ATTNPREP_KERNELS_OPS_MLA_INSERT_TASK_CUH_

#include "kernels/cuda/encode.cuh"
#include "kernels/cuda/placement.cuh"
#include "kernels/cuda/specialized.cuh"
#include "kernels/ops/mla_insert/op.h"

namespace attnprep::kernels::cuda {

// One warp for each token.
struct MlaInsertTask : Task<MlaInsert> {
  MlaInsertTask() = default;
  explicit MlaInsertTask(const Params& params)
      : Task{.blocks = BlocksOfWarps(params.tokens),
             .prefetch_warps = PrefetchWarps(params.tokens),
             .p = params} {}

  ATTNPREP_HD void Assume(Assumptions& assumptions) {
    assumptions.Dense(p.positions, p.slots);
    assumptions.Encodes(p.pages.encoding, Kv656::kId);
    assumptions.Fp32(p.rope);
  }

  ATTNPREP_DEVICE void PrefetchFor(int32_t t) const {
    PrefetchForInsert(p, t, p.norm.weight, kKvWidth);
  }

  ATTNPREP_DEVICE void Run(const Context& context, uint32_t block) const {
    const int32_t t = GridWarp(block);
    if (t >= p.tokens) return;
    const auto packed = KvRow::Packed::Load(p.latent.At(t));
    const bool has_rotary = p.k_rope.data && Lane() < KvRow::kRopeLanes;
    const uint4 packed_rotary = has_rotary ? Read<uint4>(p.k_rope.At<uint4>(t) + Lane()) : uint4{};
    const KvRow::Weights weight(p.norm.weight);
    const auto [position, slot, bans] = InsertToken::Load(p, t, context);
    KvRow row = packed.Unpack();
    const auto [to, status] = RotatedDestination(p, position, slot, bans);
    const bool round_once = p.pages.encoding.round_once;
    if (p.norm.weight.data) {
      row.RmsNorm(p.norm.eps);
      row.Multiply(weight.Get());
      if (!round_once) row.Round();
    }
    // The latent is stored while the angles load. Its loads must have been waited for by then, as
    // all those that are used past a branch share one counter.
    const float amax = FromBits(PinInRegister(Bits(row.LaneAmax())));
    IssueLoads();
    const Angles angles = KvRow::LoadAngles(p.rope, position);
    IssueLoads();
    if (p.latent_out.data) row.Pack().Store(p.latent_out.At(t));
    if (to.values) StoreLatent(row, p.pages.encoding, p.kv_scale, to);

    // Without k_rope, and in the other lanes, these are zeros.
    const Vec8 rotary = Rotated(packed_rotary, p.rope, angles, round_once);
    if (p.k_rope_out.data && Lane() < KvRow::kRopeLanes)
      Write(p.k_rope_out.At<uint4>(t) + Lane(), p.rope.Covers(position) ? rotary.Pack() : uint4{});
    if (!to.values) return CountIfFailed(status, context, Lane() == 0);
    if (Lane() < KvRow::kRopeLanes && p.pages.width > kKvWidth)
      StoreRotary(rotary, p.pages.encoding, p.kv_scale, to);
    const bool finite = AllOver<kWarpLanes>(IsFinite(MaxOrNan(amax, rotary.Amax())));
    context.CountIf(!finite & (Lane() == 0), Fault::kNonFinite);
  }
};

}  // namespace attnprep::kernels::cuda

#endif  // ATTNPREP_KERNELS_OPS_MLA_INSERT_TASK_CUH_
