#ifndef ATTNPREP_KERNELS_OPS_INDEX_QUERY_TASK_CUH_
#define ATTNPREP_KERNELS_OPS_INDEX_QUERY_TASK_CUH_

#include <bit>

#include "kernels/cuda/encode_index.cuh"
#include "kernels/cuda/heads.cuh"
#include "kernels/ops/index_query/op.h"

namespace attnprep::kernels::cuda {

template <typename F>
ATTNPREP_HD void AssumeIndexQuery(IndexQuery& p, Assumptions& assumptions) {
  assumptions.Dense(p.positions);
  assumptions.Encodes(p.encoding, F::kId);
  if (F::kScales == 1) assumptions.Is(p.scales_out.data, nullptr);
  if (!F::kTakesRoundOnce) assumptions.Is(p.encoding.round_once, false);
  assumptions.Fp32(p.rope);
}

// A warp takes four heads in each of its rounds. Its set-up costs as much as two rounds.
template <typename AssumedFormat>
struct IndexQueryTask : QueryTask<IndexQuery> {
  static constexpr int kRound = IndexRow::kPerWarp;
  // With more, the last blocks leave the GPU idle for longer.
  static constexpr int kMaxRounds = 4;
  static constexpr int kBusyWarps = 2048;  // Enough to keep the GPU busy.

  explicit IndexQueryTask(const Params& params)
      : QueryTask(params, params.heads,
                  kRound * std::clamp<int64_t>(std::bit_floor(uint64_t{1} * params.tokens *
                                                              params.heads / kRound / kBusyWarps),
                                               1, kMaxRounds)) {}

  ATTNPREP_HD void Assume(Assumptions& assumptions) {
    AssumeIndexQuery<AssumedFormat>(p, assumptions);
  }

  ATTNPREP_DEVICE void Run(const Context& context, uint32_t block) const {
    const HeadGroups::Group group = groups.Of(block);
    const int32_t t = group.token, first = group.first_head;
    if (t >= p.tokens) return;
    const int32_t end = Min(first + groups.each(), p.heads), own = first + IndexRow::InWarp();
    // The lane in place i of a row fetches, and finally stores, the weight of that row in round i.
    const int32_t weighted = own + IndexRow::Place() * kRound;
    const std::byte* q = p.q.At(t);
    std::byte* values = p.values_out.At(t);
    std::byte* scales = p.scales_out.data ? p.scales_out.At(t) : nullptr;
    const Floats weights = p.Weights(t);

    const int64_t position = p.positions.Or(t, 0);
    auto row = IndexRow::Packed::Load(Advanced(q, own, p.q.strides[1]), own < end);
    if (weighted < end && IndexRow::Place() > 0) {
      Prefetch(Advanced(q, weighted, p.q.strides[1]));
      Prefetch(Advanced(q, weighted, p.q.strides[1]) + kIndexWidth);
    }
    const Loaded1 loaded_weight(weights, Min(weighted, end - 1));
    IndexRotation rotation(p.rotation, p.rope);
    rotation.Load(rotation.AnglesAt(position));
    const bool covered = p.rope.Covers(position);
    if (!covered) row = {};

    Quantized mine = {};
    for (int32_t h = own, left = end - first;; left -= kRound) {
      const RowAddress to = {Advanced(values, h, p.values_out.strides[1]),
                             scales ? Advanced(scales, h, p.scales_out.strides[1]) : nullptr};
      const Quantized result = StoreRotated(row, rotation, p.encoding, to, h < end);
      if (h == weighted) mine = result;
      if (left <= kRound) break;
      h += kRound;
      row = IndexRow::Packed::Load(Advanced(q, Min(h, end - 1), p.q.strides[1]), covered);
    }
    if (weighted >= end) return;
    const float weight = loaded_weight.Get(weights.bf16);
    p.weights_out.At<float>(t)[weighted] = p.Scaled(covered ? weight : 0, mine.scale);
    if (covered ? !(mine.finite & IsFinite(weight)) : weighted == 0)
      context.CountIf(p.live(t), covered ? Fault::kNonFinite : Fault::kPosition);
  }
};

// The two ways to spread index rows over a warp. They give the same bits.
struct WarpIndexRowLayout {
  using Rotation = WarpIndexRotation;
  static constexpr int kLanes = kWarpLanes;
  ATTNPREP_DEVICE static uint2 Load(const std::byte* row, bool) {
    return WarpIndexRow::LoadBf16(row);
  }
};

struct IndexRowLayout {
  using Rotation = IndexRotation;
  static constexpr int kLanes = IndexRow::kLanes;
  ATTNPREP_DEVICE static IndexRow::Packed Load(const std::byte* row, bool live) {
    return IndexRow::Packed::Load(row, live);
  }
};

// For few heads: one round for each warp.
template <typename Layout, typename AssumedFormat, int kBlockSize = kBlockThreads>
struct FewIndexQueriesTask : QueryTask<IndexQuery> {
  static constexpr int kThreads = kBlockSize;
  static constexpr int kHeads = kWarpLanes / Layout::kLanes;

  FewIndexQueriesTask() = default;
  explicit FewIndexQueriesTask(const Params& params)
      : QueryTask(params, params.heads, kHeads, kThreads) {}

  ATTNPREP_HD void Assume(Assumptions& assumptions) {
    AssumeIndexQuery<AssumedFormat>(p, assumptions);
    groups.Assume(kHeads, assumptions);
  }

  ATTNPREP_DEVICE void Run(const Context& context, uint32_t block) const {
    const HeadGroups::Group group = groups.Of(block);
    const int32_t t = group.token, head = group.first_head + Lane() / Layout::kLanes;
    if (t >= p.tokens) return;
    const bool live = kHeads == 1 || head < p.heads,
               is_leader = live & (Lane() % Layout::kLanes == 0);
    const int64_t position = p.positions.Or(t, 0);
    auto packed = Layout::Load(p.q.At(t, head), live);
    const Loaded1 loaded_weight(p.Weights(t), live ? head : 0);
    typename Layout::Rotation rotation(p.rotation, p.rope);
    rotation.Load(rotation.AnglesAt(position));
    const bool covered = p.rope.Covers(position);
    if (!covered) packed = {};
    const float weight = covered ? loaded_weight.Get(p.bf16_weights) : 0;
    const Quantized result =
        StoreRotated(packed, rotation, p.encoding, p.Destination(t, head), live);
    if (is_leader) Write(p.weights_out.At<float>(t) + head, p.Scaled(weight, result.scale));
    if (is_leader & (covered ? !(result.finite & IsFinite(weight)) : head == 0))
      context.CountIf(p.live(t), covered ? Fault::kNonFinite : Fault::kPosition);
  }
};

// V4's FP8 query with the Hadamard rotation has the longest chain of instructions, and so gains
// from a specialization of its own.
struct FewRotatedIndexQueriesTask : FewIndexQueriesTask<IndexRowLayout, IndexFp8> {
  using FewIndexQueriesTask::FewIndexQueriesTask;

  ATTNPREP_HD void Assume(Assumptions& assumptions) {
    FewIndexQueriesTask::Assume(assumptions);
    assumptions.Is(p.rotation, Rotation::kLastAdjacent);
    assumptions.Is(p.encoding.hadamard, true);
    assumptions.Is(p.encoding.round_once, false);
  }
};

}  // namespace attnprep::kernels::cuda

#endif  // ATTNPREP_KERNELS_OPS_INDEX_QUERY_TASK_CUH_
