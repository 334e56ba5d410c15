#ifndef ATTNPREP_KERNELS_OPS_QNORM_ROPE_KV_INSERT_TASK_CUH_
#define ATTNPREP_KERNELS_OPS_QNORM_ROPE_KV_INSERT_TASK_CUH_

#include "kernels/cuda/encode.cuh"
#include "kernels/cuda/heads.cuh"
#include "kernels/cuda/placement.cuh"
#include "kernels/ops/qnorm_rope_kv_insert/op.h"

namespace attnprep::kernels::cuda {

enum class QueryWork : uint8_t { kNorm, kCopy, kTails };

// One warp for each token's KV, then one for each kHeads heads of its query.
template <int kHeads, int kBlockSize = kBlockThreads, QueryWork kWork = QueryWork::kNorm>
struct QNormRopeKvInsertTask : Task<QNormRopeKvInsert> {
  static constexpr int kThreads = kBlockSize;

  uint32_t kv_blocks = 0;
  HeadGroups groups;

  static bool Takes(const Params& p) {
    return kWork == (!p.skip_q_norm         ? QueryWork::kNorm
                     : p.only_turns_tails() ? QueryWork::kTails
                                            : QueryWork::kCopy);
  }

  QNormRopeKvInsertTask() = default;
  explicit QNormRopeKvInsertTask(const Params& params)
      : Task{.p = params},
        kv_blocks(BlocksOfWarps(p.slots.size, kThreads)),
        groups(p.padded_heads, kHeads) {
    blocks = kv_blocks + (p.padded_heads > 0 ? groups.Blocks(p.tokens, kThreads) : 0);
    prefetch_warps = PrefetchWarps(p.tokens);
  }

  ATTNPREP_HD void Assume(Assumptions& assumptions) {
    assumptions.Is(p.half, Half::kBf16);
    assumptions.Dense(p.positions, p.slots);
    assumptions.Encodes(p.pages.encoding, Kv584::kId);
    assumptions.Is(p.has_valid, false);
    assumptions.Fp32(p.rope);
    assumptions.Holds(p.rope.data != nullptr);
  }

  ATTNPREP_DEVICE void PrefetchFor(int32_t t) const {
    PrefetchForInsert(p, t, p.kv_norm_weight, kKvWidth);
  }

  ATTNPREP_DEVICE void Run(const Context& context, uint32_t block) const {
    p.half == Half::kBf16 ? RunAs<Half::kBf16>(context, block) : RunAs<Half::kFp16>(context, block);
  }

 private:
  template <Half kHalf>
  ATTNPREP_DEVICE void RunAs(const Context& context, uint32_t block) const {
    if (block < kv_blocks) return InsertKv<kHalf>(context, GridWarp(block));
    const auto [t, first] = groups.Of(block - kv_blocks);
    if (t >= p.tokens) return;
    if constexpr (kWork == QueryWork::kTails) {
      TurnTails<kHalf>(context, t, first);
    } else {
      PrepareQuery<kHalf>(context, t, first);
    }
  }

  template <Half kHalf>
  ATTNPREP_DEVICE void InsertKv(const Context& context, int32_t t) const {
    if (t >= p.slots.size) return;
    const auto packed = KvRow::Packed::Load(p.kv.At(t));
    const KvRow::Weights weight(p.kv_norm_weight);
    const auto [position, slot, bans] = InsertToken::Load(p, t, context);
    KvRow row = packed.template Unpack<kHalf>();
    const Angles angles = KvRow::LoadAngles(p.rope, position);
    IssueLoads();
    const auto [to, status] = p.pages.DestinationOf(slot, bans);
    if (!to.values) return CountIfFailed(status, context, Lane() == 0);
    if (!p.rope.Covers(position)) {
      if (p.padded_heads == 0 && Lane() == 0)
        context.Count(Fault::kPosition);  // Else the query does.
      return;
    }
    bool finite = true;
    if (p.kv_norm_weight.data) {
      finite = row.RmsNorm(p.eps);
      row.Multiply(weight.Get());
      row.Round<kHalf>();
    }
    if (p.rope.data) row.RotateTail(angles);
    StoreWindowRow(row, p.pages.encoding, p.kv_gain, to);
    context.CountIf(!(row.Finite() & finite) & (Lane() == 0), Fault::kNonFinite);
  }

  template <Half kHalf>
  ATTNPREP_DEVICE void PrepareQuery(const Context& context, int32_t t, int32_t first) const {
    const std::byte* q = p.q.At(t, first);
    std::byte* out = p.q_out.At(t, first);
    const auto head_out = [&](int i) { return Advanced(out, i, p.q_out.strides[1]); };
    int live = 0;  // Heads of this group that are not zeros.
    if (first < p.heads) {
      int64_t position = p.positions.Or(t, 0);
      KvRow::Packed packed[kHeads];
#pragma unroll
      for (int i = 0; i < kHeads; ++i)
        packed[i] = KvRow::Packed::Load(Advanced(q, i, p.q.strides[1]), first + i < p.heads);
      IssueLoads(position);
      const Angles angles = KvRow::LoadAngles(p.rope, position);
      IssueLoads();
      if (p.rope.Covers(position)) live = p.heads - first;
      int non_finite = 0;
      KvRow rows[kHeads];
#pragma unroll
      for (int i = 0; i < kHeads; ++i) {
        rows[i] = packed[i].template Unpack<kHalf>();
        non_finite += !(kWork == QueryWork::kNorm ? rows[i].RmsNorm(p.eps) : rows[i].Finite());
      }
#pragma unroll
      for (int i = 0; i < kHeads; ++i) {
        if (p.rope.data) rows[i].RotateTail(angles);
        if (i < live) StoreQuery<kHalf>(rows[i], head_out(i));
      }
      if ((live > 0 ? non_finite > 0 : first == 0) && Lane() == 0 && p.live(t))
        live > 0 ? context.Count(Fault::kNonFinite, non_finite) : context.Count(Fault::kPosition);
    }
    for (int i = live; i < Min(kHeads, p.padded_heads - first); ++i)
      p.fp8() ? KvRow{}.StoreE4m3(head_out(i)) : KvRow::Packed{}.Store(head_out(i));
  }

  // Eight lanes take each head.
  template <Half kHalf>
  ATTNPREP_DEVICE void TurnTails(const Context& context, int32_t t, int32_t first) const {
    constexpr int kLanes = KvRow::kRopeLanes, kHeadVecs = kKvWidth / kVecWidth;
    static_assert(kHeads * kLanes == kWarpLanes);
    const int32_t head = first + Lane() / kLanes, place = Lane() % kLanes;
    uint4* row = p.q_out.At<uint4>(t, head);
    uint4* tail = row + (kHeadVecs - kLanes + place);
    int64_t position = p.positions.Or(t, 0);
    const uint4 packed = head < p.heads ? Read<uint4>(tail) : uint4{};
    IssueLoads(position);
    const Angles angles = KvRow::LoadAngles(p.rope, position);
    if (!p.rope.Covers(position)) [[unlikely]] {
      for (int i = place; i < kHeadVecs && head < p.heads; i += kLanes) Write(row + i, uint4{});
      return context.CountIf(head == 0 && place == 0 && p.live(t), Fault::kPosition);
    }
    Vec8 vec = Vec8::Unpack<kHalf>(packed);
    const bool finite = AllOver<kLanes>(IsFinite(vec.Amax()));
    if (p.rope.data) vec.Rotate(angles);
    if (head < p.heads) Write(tail, vec.Pack<kHalf>());
    if (!finite && place == 0 && p.live(t)) context.Count(Fault::kNonFinite);
  }

  template <Half kHalf>
  ATTNPREP_DEVICE void StoreQuery(KvRow row, std::byte* to) const {
    if (!p.fp8()) return row.Pack<kHalf>().Store(to);
    row.Multiply(p.q_gain);
    row.StoreE4m3(to);
  }
};

}  // namespace attnprep::kernels::cuda

#endif  // ATTNPREP_KERNELS_OPS_QNORM_ROPE_KV_INSERT_TASK_CUH_
