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
  static constexpr int kRegisters = 80;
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

  struct Addresses {
    bool fresh;          // Whether member j is in this step, in lane j.
    int32_t slot;        // Or else the slot of its state,
    const float* saved;  // which is here.
    int32_t position;
    RowAddress to;
  };

  ATTNPREP_DEVICE Addresses AddressesFor(int32_t t, const Context& context) const {
    const int back = kMembers - 1 - Lane() % kMembers;
    const Token token = p.groups.At(t);
    const int64_t slot = p.groups.slots.Or(t, kNone);
    const Pages::Bans bans = p.pages.BansOf(context);
    const bool emits = p.groups.Emits(token, slot), fresh = p.groups.InStep(token, -back);
    const int32_t saved = p.groups.Saved(token, back, context, Lane() < kMembers, emits & !fresh);
    return {fresh, saved, p.groups.StateAt(saved), static_cast<int32_t>(token.position - back),
            p.pages.ForWrite(emits ? slot : kNone, bans, context, Lane() == 0)};
  }

  template <bool kAllFresh>
  ATTNPREP_DEVICE WarpIndexRow Pool(int32_t t, const Addresses& addresses) const {
    const auto load = [](const float* row) {
      return WarpIndexRow::Of(Read<float4>(row + WarpIndexRow::Column()));
    };
    const uint32_t fresh = kAllFresh ? kAllLanes : __ballot_sync(kAllLanes, addresses.fresh);
    const KeyNorm norm(p.norm);
    Input inputs[kMembers] = {};
    WarpIndexRow keys[kMembers] = {}, gates[kMembers];
#pragma unroll
    for (int j = 0; j < kMembers; ++j) {
      gates[j] = {-INFINITY, -INFINITY, -INFINITY, -INFINITY};
      if (fresh >> j & 1) inputs[j] = Load(t - (kMembers - 1) + j);
      if (const float* saved = kAllFresh ? nullptr : FromLane(addresses.saved, j)) {
        keys[j] = load(saved);
        gates[j] = load(saved + kIndexWidth);
      }
    }
#pragma unroll
    for (int j = 0; j < kMembers; ++j) {
      const WarpIndexRow ape = load(p.ape + j * kIndexWidth);
      if (fresh >> j & 1) {
        keys[j] = WarpIndexRow::Unpack(norm.Apply(inputs[j].key));
        gates[j] = WarpIndexRow::Unpack(inputs[j].gate);
      }
      gates[j] = WarpIndexRow::Make([&](int i) { return gates[j].v[i] + ape.v[i]; });
    }
    return WarpIndexRow::Make([&](int i) {
      Pooling pooling = Pooling::Empty();
      pooling.Add({gates[0].v[i], gates[1].v[i], gates[2].v[i], gates[3].v[i]},
                  {keys[0].v[i], keys[1].v[i], keys[2].v[i], keys[3].v[i]});
      return pooling.Mean();
    });
  }

  ATTNPREP_DEVICE void Emit(int32_t t, const Context& context) const {
    const Addresses addresses = AddressesFor(t, context);
    WarpIndexRow pooled = {};
    if (addresses.to.values) {
      // Nearly all of a prefill's pools lie within the step. Without branches their loads overlap.
      const bool all_fresh = emitters.ManyTokensEach() && __all_sync(kAllLanes, addresses.fresh);
      pooled = all_fresh ? Pool<true>(t, addresses) : Pool<false>(t, addresses);
    }
    // Beside the rows' loads it would have no register, and they would wait for its spill.
    const Inspection found(p.groups, addresses.slot, addresses.position);
    if (found.AnyLacks(p.groups, context, Lane() < kMembers) || !addresses.to.values) return;
    const bool finite = StoreIndex(pooled.Pack(), p.pages.encoding, addresses.to, true).finite;
    context.CountIf(!finite & (Lane() == 0), Fault::kNonFinite);
  }
};

}  // namespace attnprep::kernels::cuda

#endif  // ATTNPREP_KERNELS_OPS_POOL_INDEX_KEYS_TASK_CUH_
