#ifndef ATTNPREP_KERNELS_OPS_INDEX_KEY_INSERT_TASK_CUH_
#define ATTNPREP_KERNELS_OPS_INDEX_KEY_INSERT_TASK_CUH_

#include "kernels/cuda/encode_index.cuh"
#include "kernels/cuda/placement.cuh"
#include "kernels/cuda/specialized.cuh"
#include "kernels/ops/index_key_insert/op.h"

namespace attnprep::kernels::cuda {

// One warp for each token.
template <int kBlockSize = kBlockThreads>
struct IndexKeyInsertTask : Task<IndexKeyInsert> {
  static constexpr int kThreads = kBlockSize;
  static constexpr int kRegisters = kBlockSize > kBlockThreads ? 32 : 48;

  IndexKeyInsertTask() = default;
  explicit IndexKeyInsertTask(const Params& params)
      : Task{.blocks = BlocksOfWarps(params.slots.size, kThreads),
             .prefetch_warps = PrefetchWarps(params.slots.size),
             .p = params} {}

  ATTNPREP_HD void Assume(Assumptions& assumptions) {
    assumptions.Dense(p.positions, p.slots);
    assumptions.Encodes(p.pages.encoding, IndexFp8::kId);
    assumptions.Fp32(p.rope);
    assumptions.Is(p.norm.weight.bf16, false);
    assumptions.Is(p.norm.bias.bf16, false);
  }

  ATTNPREP_DEVICE void PrefetchFor(int32_t t) const {
    if (t == 0) PrefetchFloats(p.norm.bias, kIndexWidth);
    PrefetchForInsert(p, t, p.norm.weight, kIndexWidth);
  }

  ATTNPREP_DEVICE void Run(const Context& context, uint32_t block) const {
    const int32_t t = GridWarp(block);
    if (t >= p.slots.size) return;
    const uint2 packed = WarpIndexRow::LoadBf16(p.k.At(t));
    const KeyNorm norm(p.norm);
    const auto [own_position, slot, bans] = InsertToken::Load(p, t, context);
    const int64_t position = p.GroupStart(own_position);
    WarpIndexRotation rotation(p.rotation, p.rope);
    rotation.Load(rotation.AnglesAt(position));
    IssueLoads();
    const auto [to, status] = RotatedDestination(p, position, slot, bans);
    WarpIndexRow row = norm.Unrounded(packed);
    if (!p.pages.encoding.round_once) row = WarpIndexRow::Unpack(row.Pack());
    const bool stores = to.values;
    const bool finite = StoreRotated(row, rotation, p.pages.encoding, to, stores).finite;
    CountIfFailed(stores & !finite ? Failed(Fault::kNonFinite) : status, context, Lane() == 0);
  }
};

}  // namespace attnprep::kernels::cuda

#endif  // ATTNPREP_KERNELS_OPS_INDEX_KEY_INSERT_TASK_CUH_
