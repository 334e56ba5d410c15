// One warp for each row.
#ifndef ATTNPREP_KERNELS_OPS_POOL_INDEX_KEYS_TASK_CUH_
#define ATTNPREP_KERNELS_OPS_POOL_INDEX_KEYS_TASK_CUH_

#include <utility>

#include "kernels/cuda/encode_index.cuh"
#include "kernels/ops/compress/groups.cuh"
#include "kernels/ops/pool_index_keys/op.h"

namespace attnprep::kernels::cuda {

// Specialized for few tokens, it has a warp for each.
template <bool kFew>
struct PoolIndexKeysTask : Task<PoolIndexKeys> {
  static constexpr int kRegisters = 96;
  static constexpr int kMembers = 4;

  Workers emitters;
  Workers savers;

  PoolIndexKeysTask() = default;
  explicit PoolIndexKeysTask(const Params& params)
      : Task{.p = params},
        emitters(Workers::InRuns(p.groups.tokens, kMembers)),
        savers(Workers::InTurns(p.groups.tokens)) {
    blocks = BlocksOfWarps(emitters.count() + savers.count());
    prefetch_warps = PrefetchWarps(p.groups.tokens);
  }

  ATTNPREP_HD void Assume(Assumptions& assumptions) {
    AssumeGroups(p.groups, kMembers, false, assumptions);
    assumptions.Encodes(p.pages.encoding, IndexFp8::kId);
    if (!kFew) return;
    emitters.OneTokenEach(assumptions);
    savers.OneTokenEach(assumptions);
  }

  ATTNPREP_DEVICE void PrefetchFor(int32_t t) const {
    const Token token = TokenToPrefetch(p.groups, t);
    if (t == 0) PrefetchLines(p.ape, kMembers * kIndexWidth * sizeof(float));
    if (IsPosition(token.position) && p.groups.PlaceInGroup(token) == kMembers - 1)
      PrefetchSaved(p.groups, token, kMembers - 1);
  }

  ATTNPREP_DEVICE void Run(const Context& context, uint32_t block) const {
    const int32_t worker = GridWarp(block);
    if (worker < emitters.count()) {
      if (emitters.ManyTokensEach()) PrefetchRun(worker, p.groups);
      return emitters.ForEach(
          worker, [&](int32_t t) { return p.groups.Emits(p.groups.At(t)); },
          [&](int32_t t) { Emit(t, context); });
    }
    ForEachSaved(
        p.groups, savers, worker - emitters.count(), context, Lane() == 0,
        [&](int32_t t) { return std::pair(Load(t), KeyNorm(p.norm)); },
        [&](const auto& loaded, float* to) {
          const auto& [input, norm] = loaded;
          const WarpIndexRow key = WarpIndexRow::Unpack(norm.Apply(input.key));
          key.StoreFp32(to);
          WarpIndexRow::Unpack(input.gate).StoreFp32(to + kIndexWidth);
          return Stamped::Head(key.v[0], key.v[1]);
        });
  }

 private:
  struct Input {
    uint2 key;
    uint2 gate;
  };
  ATTNPREP_DEVICE Input Load(int32_t t) const {
    return {WarpIndexRow::LoadBf16(p.k.At(t)), WarpIndexRow::LoadBf16(p.gate.At(t))};
  }

  // What pooling reads besides the members.
  struct Weights {
    ATTNPREP_DEVICE explicit Weights(const Params& p) : norm(p.norm) {
#pragma unroll
      for (int j = 0; j < kMembers; ++j) ape[j] = LoadFp32(p.ape + j * kIndexWidth);
    }

    KeyNorm norm;
    WarpIndexRow ape[kMembers];
  };

  ATTNPREP_DEVICE static WarpIndexRow LoadFp32(const float* row) {
    return WarpIndexRow::Of(Read<float4>(row + WarpIndexRow::Column()));
  }

  // Bit j of `fresh` says whether member j is in this step. If not, lane j has its `saved` row.
  template <bool kAllFresh>
  ATTNPREP_DEVICE WarpIndexRow Pool(int32_t t, uint32_t fresh, const float* saved,
                                    const Weights& weights) const {
    if (kAllFresh) fresh = kAllLanes;
    Input inputs[kMembers] = {};
    WarpIndexRow keys[kMembers] = {}, gates[kMembers];
#pragma unroll
    for (int j = 0; j < kMembers; ++j) {
      gates[j] = {-INFINITY, -INFINITY, -INFINITY, -INFINITY};
      if (fresh >> j & 1) inputs[j] = Load(t - (kMembers - 1) + j);
      // The last member is the token itself.
      if (const float* row = kAllFresh || j == kMembers - 1 ? nullptr : FromLane(saved, j)) {
        keys[j] = LoadFp32(row);
        gates[j] = LoadFp32(row + kIndexWidth);
      }
    }
    IssueLoads();
#pragma unroll
    for (int j = 0; j < kMembers; ++j) {
      if (fresh >> j & 1) {
        keys[j] = WarpIndexRow::Unpack(weights.norm.Apply(inputs[j].key));
        gates[j] = WarpIndexRow::Unpack(inputs[j].gate);
      }
      gates[j] = WarpIndexRow::Make([&](int i) { return gates[j].v[i] + weights.ape[j].v[i]; });
    }
    return WarpIndexRow::Make([&](int i) {
      return Pooling::Of({gates[0].v[i], gates[1].v[i], gates[2].v[i], gates[3].v[i]},
                         {keys[0].v[i], keys[1].v[i], keys[2].v[i], keys[3].v[i]})
          .Mean();
    });
  }

  ATTNPREP_DEVICE void Emit(int32_t t, const Context& context) const {
    const int back = kMembers - 1 - Lane() % kMembers;
    MemberSearch search(p.groups, p.pages, t, back, context);
    if (!search.emits) return;
    const Weights weights(p);
    const RowAddress to = p.pages.ForWrite(search.slot, search.bans, context, Lane() == 0);
    const uint32_t fresh = __ballot_sync(kAllLanes, search.in_step);
    const int32_t slot = search.Saved(p.groups);
    const Inspection found(p.groups, slot, search.token.position - back);
    // Nearly all of a prefill's pools lie within the step. Without branches their loads overlap.
    const WarpIndexRow pooled = emitters.ManyTokensEach() && fresh == kAllLanes
                                    ? Pool<true>(t, fresh, nullptr, weights)
                                    : Pool<false>(t, fresh, p.groups.StateAt(slot), weights);
    if (found.AnyLacks(p.groups, context, Lane() < kMembers) || !to.values) return;
    const bool finite = StoreIndex(pooled.Pack(), p.pages.encoding, to, true).finite;
    context.CountIf(!finite & (Lane() == 0), Fault::kNonFinite);
  }
};

}  // namespace attnprep::kernels::cuda

#endif  // ATTNPREP_KERNELS_OPS_POOL_INDEX_KEYS_TASK_CUH_
