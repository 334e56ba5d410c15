// The compressors of ratio 4. Saving and emitting have warps of their own, so that a decode step
// waits for the longer of the two and not for their sum.
#ifndef ATTNPREP_KERNELS_OPS_COMPRESS_RATIO4_CUH_
#define ATTNPREP_KERNELS_OPS_COMPRESS_RATIO4_CUH_

#include "kernels/ops/compress/pooling.cuh"

namespace attnprep::kernels::cuda {

// A KV row takes a block, and an index row a warp.
template <int kWidth>
struct Compress4Task : Task<Compress> {
  static constexpr int kThreads = kCompressorThreads;
  static constexpr int kRegisters = kWidth == kKvWidth ? 64 : 80;
  static constexpr int kSpecializedRegisters = 80;
  static constexpr int kRatio = 4;
  static constexpr int kRowWarps = kWidth == kKvWidth ? KvEmitter::kParts : 1;
  static constexpr int kMembers = 2 * kRatio;

  Workers workers;
  RowSaver saver;
  uint32_t saver_blocks = 0;

  static bool Takes(const Params& p) { return p.groups.ratio == kRatio && p.pages.width == kWidth; }

  Compress4Task() = default;
  explicit Compress4Task(const Params& params)
      : Task{.p = params},
        workers(Workers::InRuns(p.groups.tokens, kRatio)),
        saver(p.groups),
        saver_blocks(BlocksOfWarps(saver.warps(), kThreads)) {
    blocks = saver_blocks + BlocksOfWarps(workers.count() * kRowWarps, kThreads);
    prefetch_warps = PrefetchWarps(p.groups.tokens);
  }

  ATTNPREP_HD void Assume(Assumptions& assumptions) {
    AssumeGroups(p.groups, kRatio, true, assumptions);
    assumptions.Encodes(p.pages.encoding, kWidth == kKvWidth ? Kv584::kId : IndexFp8::kId);
    assumptions.Fp32(p.rope);
    workers.OneTokenEach(assumptions);
    saver.OneTokenEach(assumptions);
  }

  ATTNPREP_DEVICE void PrefetchFor(int32_t t) const {
    const Token token = TokenToPrefetch(p.groups, t);
    if (t == 0) PrefetchLines(p.ape, kMembers * kWidth * sizeof(float));
    if (!IsPosition(token.position) || p.groups.PlaceInGroup(token) != kRatio - 1) return;
    PrefetchForEmit(p, token);
    PrefetchSaved(p.groups, token, kMembers - 1);
  }

  ATTNPREP_DEVICE void Run(const Context& context, uint32_t block) const {
    if (block < saver_blocks) return saver.Run(p, context, GridWarp(block));
    const int32_t warp = GridWarp(block - saver_blocks), worker = warp / kRowWarps;
    if (workers.ManyTokensEach()) PrefetchForPrefill(warp);
    workers.ForEach(
        worker, [&](int32_t t) { return p.groups.Emits(p.groups.At(t)); },
        [&](int32_t t) { Emit(t, warp % kRowWarps, context); });
  }

 private:
  struct Addresses {
    bool emits;
    const float* row;  // Of member j, in lane j.
    int32_t slot;      // Of its state,
    int32_t position;  // and its position.
    Placement output;
  };

  // A prefill reads every row, so a worker's can arrive while it finds its group. Index rows are
  // too short to gain by that.
  ATTNPREP_DEVICE void PrefetchForPrefill(int32_t warp) const {
    PrefetchRun(warp, p.groups);
    if (kWidth != kKvWidth || warp % kRowWarps != 0) return;
    const int32_t t = warp / kRowWarps * kRatio + Lane();
    if (Lane() < kRatio && t < p.groups.tokens)
      PrefetchBulk(p.kv_score.At(t), 4 * kWidth * sizeof(float));
  }

  ATTNPREP_DEVICE Addresses AddressesFor(int32_t t, bool is_leader, const Context& context) const {
    const Token token = p.groups.At(t);
    const int64_t slot = p.groups.slots.Or(t, kNone);
    const Pages::Bans bans = p.pages.BansOf(context);
    const bool emits = p.groups.Emits(token, slot);
    const int member = Lane() % kMembers, back = kMembers - 1 - member;
    const Compress::Member found =
        p.MemberOf(token, back, context, is_leader & (Lane() < kMembers), emits);
    return {emits, OrNoMember<2 * kWidth>(found.row) + member / kRatio * kWidth, found.slot,
            static_cast<int32_t>(token.position - back),
            Placement::Of(p, GroupStart(p, token), emits ? slot : kNone, bans, context,
                          is_leader & (Lane() == 0))};
  }

  // Of two channels.
  ATTNPREP_DEVICE float2 Pool(const Addresses& addresses, int column) const {
    Pooling2 pooling = Pooling2::Empty();
    pooling.LoadAndAdd<kMembers, 2 * kWidth>(
        [&](int j) { return FromLane(addresses.row, j) + column; },
        [&](int j) { return p.ape + column + p.ApeRow(j) * kWidth; });
    return pooling.Mean();
  }

  ATTNPREP_DEVICE void Emit(int32_t t, int part, const Context& context) const {
    const Addresses addresses = AddressesFor(t, part == 0, context);
    if (!addresses.emits) return;
    if constexpr (kWidth == kKvWidth) {
      __shared__ alignas(16) float squares[kRatio][kRowWarps];
      const KvEmitter emitter(p, addresses.output, part);
      const Inspection found(p.groups, addresses.slot, addresses.position);
      const float2 pooled = Pool(addresses, emitter.column());
      const float of_part = KvEmitter::SquaresOfPart(pooled);
      if (Lane() == 0) squares[t % kRatio][part] = of_part;
      const bool lacks = found.AnyLacks(p.groups, context, (part == 0) & (Lane() < kMembers));
      __barrier_sync(0);
      if (!lacks) emitter.Emit(pooled, squares[t % kRatio], context);
    } else {
      const IndexEmitter emitter(p, addresses.output);
      const Inspection found(p.groups, addresses.slot, addresses.position);
      const float2 low = Pool(addresses, WarpIndexRow::Column());
      // Between the halves, or the loads of both would be in flight at once, and spill.
      if (found.AnyLacks(p.groups, context, Lane() < kMembers)) return;
      emitter.Emit(WarpIndexRow::Of(low, Pool(addresses, WarpIndexRow::Column() + 2)), context);
    }
  }
};

}  // namespace attnprep::kernels::cuda

#endif  // ATTNPREP_KERNELS_OPS_COMPRESS_RATIO4_CUH_
