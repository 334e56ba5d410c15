// The pooling of index keys. One warp for each row.
#ifndef ATTNPREP_KERNELS_CUDA_POOL_INDEX_KEYS_CUH_
#define ATTNPREP_KERNELS_CUDA_POOL_INDEX_KEYS_CUH_

#include <utility>

#include "kernels/cuda/groups.cuh"
#include "kernels/cuda/quad.cuh"

namespace attnprep::kernels::cuda {

struct PoolIndexKeysTask : Task<PoolIndexKeys> {
  static constexpr int kRegisters = 80;
  static constexpr bool kAwaitsItself = true;
  static constexpr int kMembers = 4;

  Workers emitters;
  Workers savers;

  PoolIndexKeysTask() = default;
  explicit PoolIndexKeysTask(const Params& params)
      : Task{.p = params},
        emitters(Workers::InRuns(p.groups.tokens, kMembers)),
        savers(Workers::InTurns(p.groups.tokens)) {
    blocks = BlocksOfWarps(emitters.count() + savers.count());
    scouts = ScoutsFor(p.groups.tokens);
  }

  ATTNPREP_HD void Describe(Form& form) {
    DescribeGroups(p.groups, kMembers, false, form);
    form.Encodes(p.pages.encoding, PageFormat::kIndexFp8);
    emitters.OneTokenEach(form);
    savers.OneTokenEach(form);
  }

  ATTNPREP_DEVICE void Scout(int32_t t) const {
    if (t == 0) PrefetchLines(p.ape, kMembers * kIndexWidth * sizeof(float));
    const Token token = PeekToken(p.groups, t);
    if (IsPosition(token.position) && p.groups.PlaceInGroup(token) == kMembers - 1)
      PrefetchSaved(p.groups, token, kMembers - 1);
  }

  ATTNPREP_DEVICE void Run(const Context& context, uint32_t block) const {
    const int32_t worker = GridWarp(block);
    if (worker < emitters.count()) {
      return emitters.ForEach(
          worker, [&](int32_t t) { return p.groups.Emits(p.groups.At(t)); },
          [&](int32_t t) { Emit(t, context); });
    }
    ForEachSaved(
        p.groups, savers, worker - emitters.count(), context, Lane() == 0,
        [&](int32_t t) { return std::pair(Load(t), KeyNorm(p.norm)); },
        [&](const auto& loaded, float* to) {
          const auto& [input, norm] = loaded;
          Quad::Unpack(norm.Apply(input.key)).StoreFp32(to);
          Quad::Unpack(input.gate).StoreFp32(to + kIndexWidth);
        });
  }

 private:
  struct Input {
    uint2 key;
    uint2 gate;
  };
  ATTNPREP_DEVICE Input Load(int32_t t) const {
    return {Quad::LoadBf16(p.k.At(t)), Quad::LoadBf16(p.gate.At(t))};
  }

  ATTNPREP_DEVICE void Emit(int32_t t, const Context& context) const {
    AwaitEarlierKernels(t);
    const KeyNorm norm(p.norm);
    Input inputs[kMembers];
#pragma unroll
    for (int j = 0; j < kMembers; ++j) inputs[j] = Load(max(t - (kMembers - 1) + j, 0));
    // Lane j finds member j.
    const int back = kMembers - 1 - Lane() % kMembers;
    const Token token = p.groups.At(t);
    const uint32_t fresh = __ballot_sync(kAllLanes, p.groups.InStep(token, -back));
    if (!p.groups.Emits(token)) return;
    const float* mine =
        p.groups.Saved(token, back, context, Lane() < kMembers, !(fresh >> Lane() & 1));
    const RowAddress to = p.pages.ForWrite(p.groups.slots.Or(t, kNone), context, Lane() == 0);

    const auto load = [](const float* row) { return Quad::Of(Read<float4>(row + Quad::Column())); };
    Quad keys[kMembers], gates[kMembers];
#pragma unroll
    for (int j = 0; j < kMembers; ++j) {
      keys[j] = {};
      gates[j] = {-INFINITY, -INFINITY, -INFINITY, -INFINITY};
      if (const float* saved = FromLane(mine, j)) {
        keys[j] = load(saved);
        gates[j] = load(saved + kIndexWidth);
      }
    }
#pragma unroll
    for (int j = 0; j < kMembers; ++j) {
      if (fresh >> j & 1) {
        keys[j] = Quad::Unpack(norm.Apply(inputs[j].key));
        gates[j] = Quad::Unpack(inputs[j].gate);
      }
      const Quad ape = load(p.ape + j * kIndexWidth);
      gates[j] = Quad::Make([&](int i) { return gates[j].v[i] + ape.v[i]; });
    }
    const Quad pooled = Quad::Make([&](int i) {
      Pooling pooling = Pooling::Empty();
      pooling.Add({gates[0].v[i], gates[1].v[i], gates[2].v[i], gates[3].v[i]},
                  {keys[0].v[i], keys[1].v[i], keys[2].v[i], keys[3].v[i]});
      return pooling.Mean();
    });
    const bool finite = StoreIndex(pooled.Pack(), p.pages.encoding, to, to.values).finite;
    context.CountIf(!finite && to.values && Lane() == 0, Fault::kNonFinite);
  }
};

}  // namespace attnprep::kernels::cuda

#endif  // ATTNPREP_KERNELS_CUDA_POOL_INDEX_KEYS_CUH_
