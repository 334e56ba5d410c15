#ifndef ATTNPREP_KERNELS_OPS_PACK_QUERY_TASK_CUH_
#define ATTNPREP_KERNELS_OPS_PACK_QUERY_TASK_CUH_

#include "kernels/cuda/heads.cuh"
#include "kernels/cuda/row.cuh"
#include "kernels/ops/pack_query/op.h"

namespace attnprep::kernels::cuda {

// One warp for each two heads. Eight lanes take each head's rotary part.
struct PackQueryTask : QueryTask<PackQuery> {
  static constexpr int kHeads = 2;

  PackQueryTask() = default;
  explicit PackQueryTask(const Params& params) : QueryTask(params, params.padded_heads, kHeads) {}

  ATTNPREP_HD void Assume(Assumptions& assumptions) {
    assumptions.Dense(p.positions);
    assumptions.Fp32(p.rope);
  }

  ATTNPREP_DEVICE void Run(const Context& context, uint32_t block) const {
    const auto [t, first] = groups.Of(block);
    if (t >= p.tokens) return;
    int64_t position = p.positions.Or(t, 0);
    KvRow::Packed packed[kHeads];
#pragma unroll
    for (int i = 0; i < kHeads; ++i)
      packed[i] = KvRow::Packed::Load(p.q_nope.At(t, first + i), first + i < p.heads);
    const int own = Lane() / KvRow::kRopeLanes, place = Lane() % KvRow::kRopeLanes;
    const bool has_rotary = (p.q_rope.data != nullptr) & (own < kHeads) & (first + own < p.heads);
    const uint4 packed_rotary =
        has_rotary ? Read<uint4>(p.q_rope.At<uint4>(t, first + own) + place) : uint4{};
    IssueLoads(position);
    const Angles angles = KvRow::LoadAngles(p.rope, position);
    const bool covered = p.rope.Covers(position);

    uint32_t non_finite = 0;  // A bit for each head.
#pragma unroll
    for (int i = 0; i < kHeads; ++i) {
      if (first + i >= p.padded_heads) break;
      const KvRow::Packed row = covered ? packed[i] : KvRow::Packed{};
      Store(row.halves[0], t, first + i, KvRow::Column(0));
      Store(row.halves[1], t, first + i, KvRow::Column(1));
      non_finite |= !IsFinite(AmaxOfPair(LargerMagnitudes(LargestMagnitudes(row.halves[0]),
                                                          LargestMagnitudes(row.halves[1]))))
                    << i;
    }
    if (p.rope_out && own < kHeads && first + own < p.padded_heads) {
      const uint4 rotary = has_rotary && covered ? Rotated(packed_rotary, p.rope, angles) : uint4{};
      const int column = kKvWidth + place * kVecWidth;
      if (p.round_once && has_rotary && covered) {
        StoreFp8(Rotated(packed_rotary, p.rope, angles, true), t, first + own, column);
      } else {
        Store(rotary, t, first + own, column);
      }
      non_finite |= !IsFinite(AmaxOfPair(LargestMagnitudes(rotary))) << own;
    }
    if (!covered && first == 0 && Lane() == 0 && p.live(t)) context.Count(Fault::kPosition);
    non_finite = __reduce_or_sync(kAllLanes, non_finite);
    if (non_finite != 0 && Lane() == 0 && p.live(t))
      context.Count(Fault::kNonFinite, __popc(non_finite));
  }

 private:
  ATTNPREP_DEVICE void Store(uint4 vec, int32_t t, int32_t h, int column) const {
    p.fp8 ? StoreFp8(Vec8::Unpack(vec), t, h, column) : Write(p.q_out.At(t, h) + 2 * column, vec);
  }

  ATTNPREP_DEVICE void StoreFp8(const Vec8& vec, int32_t t, int32_t h, int column) const {
    const Vec8 scaled = p.round_once ? vec.Over({p.scale, false}) : vec.Times(p.gain);
    Write(p.q_out.At(t, h) + column, scaled.ToE4m3());
  }
};

}  // namespace attnprep::kernels::cuda

#endif  // ATTNPREP_KERNELS_OPS_PACK_QUERY_TASK_CUH_
