// The compressors of ratio 4. Saving and emitting have warps of their own, so that a decode step
// waits for the longer of the two and not for their sum.
#ifndef ATTNPREP_KERNELS_OPS_COMPRESS_RATIO4_CUH_
#define ATTNPREP_KERNELS_OPS_COMPRESS_RATIO4_CUH_

#include "kernels/ops/compress/pooling.cuh"

namespace attnprep::kernels::cuda {

// A KV row takes a block. An index row takes two warps in a decode batch, and otherwise one.
template <int kWidth>
struct Compress4Task : Task<Compress> {
  static constexpr int kThreads = kCompressorThreads;
  static constexpr int kRegisters = kWidth == kKvWidth ? 64 : 80;
  static constexpr int kSpecializedRegisters = 80;
  static constexpr int kRatio = 4;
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
    blocks = saver_blocks + BlocksOfWarps(workers.count() * RowWarps(), kThreads);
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
    PrefetchSaved(p.groups, token, kMembers - 1);
  }

  ATTNPREP_DEVICE void Run(const Context& context, uint32_t block) const {
    if (block < saver_blocks) return saver.Run(p, context, GridWarp(block));
    const int32_t warp = GridWarp(block - saver_blocks), worker = warp / RowWarps();
    if (workers.ManyTokensEach()) PrefetchForPrefill(warp);
    workers.ForEach(
        worker, [&](int32_t t) { return p.groups.Emits(p.groups.At(t)); },
        [&](int32_t t) { Emit(t, warp % RowWarps(), context); });
  }

 private:
  ATTNPREP_HD uint32_t RowWarps() const {
    return kWidth == kKvWidth ? KvEmitter::kParts : workers.ManyTokensEach() ? 1 : 2;
  }

  // A prefill reads every row, so a worker's can arrive while it finds its group. Index rows are
  // too short to gain by that.
  ATTNPREP_DEVICE void PrefetchForPrefill(int32_t warp) const {
    PrefetchRun(warp, p.groups);
    if (kWidth != kKvWidth || warp % RowWarps() != 0) return;
    const int32_t t = warp / RowWarps() * kRatio + Lane();
    if (Lane() < kRatio && t < p.groups.tokens)
      PrefetchBulk(p.kv_score.At(t), 4 * kWidth * sizeof(float));
  }

  ATTNPREP_DEVICE auto EmitterOf(const Token& token, int part) const {
    if constexpr (kWidth == kKvWidth) {
      return KvEmitter(p, token, part);
    } else {
      return IndexEmitter(p, token);
    }
  }

  // Two channels of a group's members.
  using Group = Members<kMembers, 2 * kWidth>;

  ATTNPREP_DEVICE void LoadApe(Group& group, int column) const {
    group.LoadApe([&](int j) { return p.ape + column + p.ApeRow(j) * kWidth; });
  }

  ATTNPREP_DEVICE static float2 Mean(Group& group, const Token& token) {
    IssueLoads();
#pragma unroll
    for (int j = 0; j < kRatio; ++j) {
      if (token.position < kRatio) group.each[j].ape = {-INFINITY, -INFINITY};
    }
    return Pooling2::Of(group.each).Mean();
  }

  // Lane j finds member j.
  ATTNPREP_DEVICE void Emit(int32_t t, int part, const Context& context) const {
    const int member = Lane() % kMembers, back = kMembers - 1 - member;
    MemberSearch search(p.groups, p.pages, t, back, context);
    if (!search.emits) return;
    const Token& token = search.token;
    const auto emitter = EmitterOf(token, part);
    const int column = kWidth == kKvWidth ? part * KvEmitter::kChannels + 2 * Lane()
                                          : WarpIndexRow::Column() + 2 * part;
    Group group;
    LoadApe(group, column);
    IssueLoads();
    const auto [to, status] = RotatedDestination(p, GroupStart(p, token), search.slot, search.bans);
    CountIfFailed(status, context, (part | Lane()) == 0);

    const auto [whole_row, slot] = p.MemberAt(t - back, search.in_step, search.Saved(p.groups));
    // The last member stands in for a missing one, which has no weight or leaves no row.
    const float* row =
        whole_row ? whole_row + member / kRatio * kWidth : p.kv_score.At<float>(t) + kWidth;
    group.LoadRows(row, 0, column);
    const Inspection found(p.groups, slot, token.position - back);
    const float2 pooled = Mean(group, token);
    const auto lacks = [&] {
      return found.AnyLacks(p.groups, context, (part == 0) & (Lane() < kMembers));
    };
    if constexpr (kWidth == kKvWidth) {
      __shared__ alignas(16) float squares[kRatio][KvEmitter::kParts];
      const float of_part = KvEmitter::SquaresOfPart(pooled);
      if (Lane() == 0) squares[t % kRatio][part] = of_part;
      const bool whole = !lacks();
      __barrier_sync(0);
      if (whole) emitter.Emit(pooled, squares[t % kRatio], to, context);
    } else if (RowWarps() == 2) {
      // Each warp of the block gets here once, or else ends.
      __shared__ float2 halves[kThreads];
      halves[threadIdx.x] = pooled;
      const bool whole = !lacks();
      __barrier_sync(0);
      if (whole & (part == 0))
        emitter.Emit(WarpIndexRow::Of(pooled, halves[threadIdx.x + kWarpLanes]), to, context);
    } else {
      // Between the halves, or the loads of both would be in flight at once, and spill.
      if (lacks()) return;
      LoadApe(group, column + 2);
      group.LoadRows(row, 0, column + 2);
      emitter.Emit(WarpIndexRow::Of(pooled, Mean(group, token)), to, context);
    }
  }
};

}  // namespace attnprep::kernels::cuda

#endif  // ATTNPREP_KERNELS_OPS_COMPRESS_RATIO4_CUH_
