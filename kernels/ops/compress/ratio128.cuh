// The compressor of ratio 128.
//
// A whole group is 512 KB, which one SM takes ten microseconds to read. So a cluster of eight
// thread groups pools it, 64 channels each, and they exchange only their sums of squares. In the
// online form a short run of members, as in decoding, takes one block instead.
#ifndef ATTNPREP_KERNELS_OPS_COMPRESS_RATIO128_CUH_
#define ATTNPREP_KERNELS_OPS_COMPRESS_RATIO128_CUH_

#include <utility>

#include "kernels/cuda/cluster.cuh"
#include "kernels/ops/compress/pooling.cuh"

namespace attnprep::kernels::cuda {

// A kv_score row that has no weight. Reading it in place of a missing member takes no branch.
struct NoMember {
  constexpr NoMember() { std::fill_n(row + kKvWidth, kKvWidth, -INFINITY); }

  alignas(16) float row[2 * kKvWidth] = {};
};
static const __device__ NoMember kNoMember;

// A thread group is usually a block. But the GPU deals clusters of eight blocks unevenly, so for
// many groups a block has four thread groups and an SM to itself. That is not for the online form.
template <bool kOnline, bool kFew, int kBlockThreadGroups = 1>
struct Compress128Task : Task<Compress> {
  // Of kBatch members each, that a warp loads at once.
  static constexpr int kBatches = kFew && !kOnline ? 2 : 1;
  // With 48, as many clusters of eight fit the GPU at once as 8,192 tokens need.
  static constexpr int kRegisters = (kFew || kBlockThreadGroups > 1 ? 48 : 32) + 16 * kBatches;
  static constexpr int kThreads = kBlockThreadGroups * kCompressorThreads;
  static constexpr int kWarps = kCompressorThreads / kWarpLanes;  // Of a thread group.
  static constexpr int kClusterBlocks = kClusterThreadGroups / kBlockThreadGroups;
  static constexpr int kRatio = 128;
  static constexpr int kBatch = 4;
  static constexpr int kWarpMembers = kRatio / kWarps;
  static constexpr int kRowBytes = 2 * kKvWidth * sizeof(float);  // Of kv_score.
  // Up to this many members are added one by one, so drafts give the same bits as single steps.
  static constexpr int kShortRun = kWarpLanes;
  static_assert(kShortRun > kMaxRollbackTokens);
  static_assert(kClusterThreadGroups == KvEmitter::kParts);
  // About one block on each SM: enough if every sequence of a decode batch ends a group at once.
  static constexpr int kDecodeClusters = 15;

  int32_t clusters = 0;
  Workers short_runs;
  RowSaver saver;

  static bool Takes(const Params& p) {
    return p.groups.ratio == kRatio && p.groups.online() == kOnline;
  }

  Compress128Task() = default;
  explicit Compress128Task(const Params& params) : Task{.p = params} {
    const Groups& groups = p.groups;
    if (kOnline) {
      short_runs = Workers::InTurns(groups.tokens);
    } else {
      saver = RowSaver(groups);
    }
    if (!kOnline || groups.tokens > kShortRun) {
      // Cluster c looks at the tokens c, c + clusters, and so on. An odd number spreads the ends of
      // groups evenly, both in a prefill and in a decode batch, where they can be adjacent.
      const int32_t at_least = std::min(groups.tokens, kOnline ? 3 : kDecodeClusters);
      clusters = std::max<int32_t>(at_least, CeilDiv(groups.tokens, kRatio)) | 1;
      cluster = kClusterBlocks;
    }
    blocks = clusters * kClusterBlocks;
    if (kBlockThreadGroups == 1)
      blocks += short_runs.count() + BlocksOfWarps(saver.warps(), kThreads);
    prefetch_warps = PrefetchWarps(groups.tokens);
  }

  ATTNPREP_HD void Assume(Assumptions& assumptions) {
    AssumeGroups(p.groups, kRatio, false, assumptions);
    assumptions.Encodes(p.pages.encoding, Kv584::kId);
    assumptions.Fp32(p.rope);
    assumptions.Is(p.groups.state.encoding.format, kOnline ? OnlineState::kId : SavedInputs::kId);
    if (!kFew) return;
    short_runs.OneTokenEach(assumptions);
    saver.OneTokenEach(assumptions);
  }

  ATTNPREP_DEVICE void PrefetchFor(int32_t t) const {
    const Token token = TokenToPrefetch(p.groups, t);
    if (!IsPosition(token.position)) return;
    if (EndsGroup(token)) PrefetchForEmit(p, token);
    // A group's saved rows are too many for one warp, so those that pool them prefetch them.
    if (!kOnline) return;
    PrefetchLines(Ape(p.groups.PlaceInGroup(token)), kKvWidth * sizeof(float));
    if (p.groups.PlaceInGroup(token) > 0) PrefetchSaved(p.groups, token, 1);
  }

  ATTNPREP_DEVICE void Run(const Context& context, uint32_t block) const {
    if (kBlockThreadGroups > 1)
      return RunThreadGroupAndSave(context, block * kBlockThreadGroups + UniformWarp() / kWarps);
    if (block < clusters * kClusterBlocks) return RunThreadGroup(context, block);
    block -= clusters * kClusterBlocks;
    if (!kOnline) return saver.Run(p, context, GridWarp(block));
    const auto wanted = [&](int32_t t) {
      if (Warp() == 0) p.groups.StampIfSkipped(t, context);
      const Token token = p.groups.At(t);
      return p.groups.HasBadPosition(token) || HasWork(token);
    };
    short_runs.ForEach(block, wanted, [&](int32_t t) { PoolShort(t, context); });
  }

 private:
  using Exchange = ClusterExchange<kBlockThreadGroups>;

  ATTNPREP_DEVICE const float* Ape(int member) const { return p.ape + member * kKvWidth; }
  ATTNPREP_DEVICE bool HasWork(const Token& token) const {
    return p.groups.Emits(token) | p.groups.Saves(token);
  }
  ATTNPREP_DEVICE bool IsLong(const Token& token) const {
    return p.groups.InStep(token, -kShortRun) & (p.groups.PlaceInGroup(token) >= kShortRun);
  }
  ATTNPREP_DEVICE bool EndsGroup(const Token& token) const {
    return p.groups.PlaceInGroup(token) == kRatio - 1;
  }

  // The online state before the token's last `fresh` members.
  struct Earlier {
    int32_t slot;
    Stamped found;
    Pooling2 pool;
  };
  ATTNPREP_DEVICE Earlier EarlierOf(const Token& token, int fresh, int column) const {
    const int32_t slot = p.groups.Saved(token, fresh, fresh <= p.groups.PlaceInGroup(token));
    const float* state = p.groups.StateAt(slot);
    return {slot, p.groups.Inspect(slot), Pooling2::Load(state ? state + column : nullptr)};
  }
  ATTNPREP_DEVICE bool Lacks(const Earlier& earlier, const Token& token, int fresh, int column,
                             const Context& context) const {
    return p.groups.Lacks(earlier.slot, earlier.found, token.position - fresh, context,
                          column == 0);
  }

  // Where the online state after a token goes.
  struct StateRow {
    float* row;  // Null for nowhere.
    int32_t slot;
  };
  ATTNPREP_DEVICE StateRow StateOf(const Token& token, const Context& context,
                                   bool is_leader) const {
    const int64_t slot = p.groups.state_slots.Or(token.t, kNone);
    return {reinterpret_cast<float*>(p.groups.state.ForWrite(slot, context, is_leader).values),
            static_cast<int32_t>(slot)};
  }
  ATTNPREP_DEVICE void Save(const Pooling2& pool, const Token& token, const StateRow& to,
                            int column, bool whole) const {
    if (!to.row) return;
    pool.Save(to.row + column);
    if (column == 0)
      p.groups.Stamp(to.slot, token.position, Stamped::Head(pool.x.max, pool.y.max), whole);
  }

  // What finishing a token's row reads. It loads while the parts' sums are exchanged.
  struct Output {
    int64_t slot;
    Pages::Bans bans;
    KvEmitter emitter;
  };
  ATTNPREP_DEVICE Output OutputOf(const Token& token, int part, const Context& context) const {
    Output output = {EndsGroup(token) ? p.groups.slots.Or(token.t, kNone) : kNone,
                     p.pages.BansOf(context), KvEmitter(p, token, part)};
    IssueLoads(output.slot, output.bans.abort, output.bans.admitted);
    return output;
  }
  ATTNPREP_DEVICE void Emit(const Token& token, const Output& output, const Pooling2& pool,
                            bool whole, const float* squares, const Context& context) const {
    const auto [to, status] = RotatedDestination(p, GroupStart(p, token), output.slot, output.bans);
    if (whole) output.emitter.Emit(pool.Mean(), squares, to, context);
    CountIfFailed(status, context, output.emitter.column() == 0);
  }

  ATTNPREP_DEVICE void PoolShort(int32_t t, const Context& context) const {
    const int column = 2 * threadIdx.x;
    const auto input = [&](int back) {
      const float* row = p.kv_score.At<float>(t - back) + column;
      return Pooling2::Member{Read<float2>(row), Read<float2>(row + kKvWidth)};
    };
    const Pooling2::Member own = input(0);
    const Token token = p.groups.At(t);
    const int place = p.groups.PlaceInGroup(token);
    const uint32_t missing =
        __ballot_sync(kAllLanes, !p.groups.InStep(token, -Lane()) | (Lane() > place));
    if (IsLong(token) | !HasWork(token)) {
      if (column != 0) return;
      context.CountIf(p.groups.HasBadPosition(token), Fault::kPosition);
      p.groups.StampIfSkipped(t, context);
      return;
    }
    const int fresh = missing ? __ffs(missing) - 1 : kShortRun;
    const auto ape = [&](int back) { return Read<float2>(Ape(place - back) + column); };
    const float2 own_ape = ape(0);
    const Earlier earlier = EarlierOf(token, fresh, column);
    Pooling2 pool = earlier.pool;
    const StateRow state = EndsGroup(token) ? StateRow{} : StateOf(token, context, column == 0);
#pragma unroll 4
    for (int back = fresh - 1; back > 0; --back) {
      const Pooling2::Member member = input(back);
      pool.Add<1>({{member.value, member.score, ape(back)}});
    }
    pool.Add<1>({{own.value, own.score, own_ape}});
    const bool whole = !Lacks(earlier, token, fresh, column, context);
    Save(pool, token, state, column, whole);
    if (!EndsGroup(token)) return;

    __shared__ alignas(16) float squares[kWarps];
    const Output output = OutputOf(token, UniformWarp(), context);
    const float of_part = KvEmitter::SquaresOfPart(pool.Mean());
    __syncthreads();  // Those of the row before have been read.
    if (Lane() == 0) squares[Warp()] = of_part;
    __syncthreads();
    Emit(token, output, pool, whole, squares, context);
  }

  // No SM is left for savers' blocks, so the other warps save while a thread group's first finishes
  // its row.
  ATTNPREP_DEVICE void RunThreadGroupAndSave(const Context& context, int32_t thread_group) const {
    RunThreadGroup(context, thread_group);
    const int32_t helper = UniformWarp() % kWarps - 1,
                  thread_groups = clusters * kClusterThreadGroups;
    if (helper < 0) return;
    for (int32_t warp = thread_group + helper * thread_groups; warp < saver.warps();
         warp += (kWarps - 1) * thread_groups)
      saver.Run(p, context, warp);
  }

  // This thread group's share of what finding and pooling the groups reads besides the rows.
  ATTNPREP_DEVICE void PrefetchShare(int32_t thread_group, int warp) const {
    if (warp == 0) PrefetchRun(thread_group, p.groups);
    if (warp == 1 && thread_group < kRatio)
      PrefetchLines(Ape(thread_group), kKvWidth * sizeof(float));
  }

  // One thread group alone owns each token, and says whether it has work. Were a client to change
  // it meanwhile, thread groups that each looked could disagree on the number of rounds. Each warp
  // then pools 16 members of a chosen token's group, and the first merges their results.
  ATTNPREP_DEVICE void RunThreadGroup(const Context& context, uint32_t thread_group) const {
    __shared__ Pooling2 of_thread_group[kBlockThreadGroups][kWarps][kWarpLanes];
    auto& of_warp = of_thread_group[thread_group % kBlockThreadGroups];
    const Groups& groups = p.groups;
    const int32_t cluster_number = thread_group / kClusterThreadGroups,
                  rank = thread_group % kClusterThreadGroups;
    const int32_t warp = kBlockThreadGroups > 1 ? UniformWarp() % kWarps : UniformWarp();
    const int32_t owned = Min(TokenOf(cluster_number, rank, Lane()), groups.tokens - 1);
    // These load while the cluster's blocks meet.
    const Token candidate = warp == 0 ? groups.At(owned) : Token{};
    const int64_t slot = warp == 0 ? groups.slots.Or(owned, kNone) : kNone;
    if (groups.tokens > kFewTokens) PrefetchShare(thread_group, warp);
    Exchange exchange;

    if (warp == 0) {
      const bool wanted =
          kOnline ? IsLong(candidate) && HasWork(candidate) : groups.Emits(candidate, slot);
      exchange.Give(rank, __ballot_sync(kAllLanes, wanted && TokenOf(cluster_number, rank, Lane()) <
                                                                 groups.tokens));
    } else if (warp == 1 && groups.tokens > kDecodeTokens) {
      // A prefill reads every row, so some can arrive while the groups are being found. More would
      // delay the finding.
      constexpr int kEarlyRows = 4;
      const int32_t row = thread_group * kWarpMembers + Lane();
      if (Lane() < kEarlyRows && row < groups.tokens) PrefetchBulk(p.kv_score.At(row), kRowBytes);
    }

    const uint32_t choices = exchange.Get()[Lane() % kClusterThreadGroups];
    uint32_t owners = __ballot_sync(kAllLanes, choices != 0 && Lane() < kClusterThreadGroups);
    for (bool first = true; owners != 0; owners &= owners - 1) {
      const int owner = __ffs(owners) - 1;
      for (uint32_t lanes = __shfl_sync(kAllLanes, choices, owner); lanes != 0;
           lanes &= lanes - 1) {
        if (!first) __syncthreads();  // The last group's results have been read.
        first = false;
        PoolGroup(TokenOf(cluster_number, owner, __ffs(lanes) - 1), rank, warp, of_warp, exchange,
                  context);
      }
    }
  }

  // The token that a lane of the thread group with rank `owner` looks at.
  ATTNPREP_DEVICE int32_t TokenOf(int32_t cluster_number, int owner, int lane) const {
    return cluster_number + (lane * kClusterThreadGroups + owner) * clusters;
  }

  ATTNPREP_DEVICE static int MemberNumber(int warp) {
    return warp * kWarpMembers + Lane() % kWarpMembers;
  }

  // Lane j of each warp finds the warp's member j.
  ATTNPREP_DEVICE void PoolGroup(int32_t t, int rank, int warp,
                                 Pooling2 (&of_warp)[kWarps][kWarpLanes], Exchange& exchange,
                                 const Context& context) const {
    const Groups& groups = p.groups;
    const bool is_leader = rank == 0 && Lane() < kWarpMembers;
    const auto [token, member] = MemberOf(t, warp, context);
    // Many groups have few saved members, and no registers to spare.
    Stamped found = kFew ? groups.Inspect(member.slot) : Stamped{};
    of_warp[warp][Lane()] = Pool(token, member.row, rank, warp);
    if (!kFew) found = groups.Inspect(member.slot);
    const bool lacks = groups.Lacks(member.slot, found, GroupStart(p, token) + MemberNumber(warp),
                                    context, is_leader);
    const int members =
        __syncthreads_count(member.row && !lacks && Lane() < kWarpMembers) / kBlockThreadGroups;
    if (warp == 0) Finish(token, rank, members, of_warp, exchange, context);
  }

  // The online form has only the members in this step.
  ATTNPREP_DEVICE std::pair<Token, Compress::Member> MemberOf(int32_t t, int warp,
                                                              const Context& context) const {
    if (kOnline) {
      const Token token = p.groups.At(t);
      const int back = p.groups.PlaceInGroup(token) - MemberNumber(warp);
      return {token, p.MemberAt(t - back, back >= 0 && p.groups.InStep(token, -back), kNone)};
    }
    const int back = kRatio - 1 - MemberNumber(warp);
    MemberSearch search(p.groups, p.pages, t, back, context);
    return {search.token, p.MemberAt(t - back, search.in_step, search.Saved(p.groups))};
  }

  ATTNPREP_DEVICE Pooling2 Pool(const Token& token, const float* row, int rank, int warp) const {
    const int origin = rank * KvEmitter::kChannels, column = origin + 2 * Lane();
    constexpr int kAtOnce = kBatches * kBatch;
    // Only the online form stores a result without all members. kNoMember's address is a load.
    if (!row) row = kOnline ? kNoMember.row : p.kv_score.At<float>(token.t);
    // A few groups are bound by latency, and many would only queue behind their own prefetches.
    if (Lane() % kWarpMembers >= kAtOnce && p.groups.tokens <= kDecodeTokens) {
      const int line = origin + Lane() / kWarpMembers * kWarpLanes;
      Prefetch(row + line);
      Prefetch(row + line + kKvWidth);
      Prefetch(Ape(MemberNumber(warp)) + line);
    }
    if (warp == 0 && p.groups.tokens > kFewTokens) PrefetchForEmit(p, token);
    Pooling2 pool = Pooling2::Empty();
#pragma unroll(kFew ? kWarpMembers / kAtOnce : 1)
    for (int lane = 0; lane < kWarpMembers; lane += kAtOnce) {
      Members<kBatch, kKvWidth> batches[kBatches];
#pragma unroll
      for (int i = 0; i < kBatches; ++i) {
        const int first = lane + i * kBatch;
        batches[i].LoadRows(row, first, column);
        batches[i].LoadApe(
            [&](int j) { return Ape(warp * kWarpMembers + first) + column + j * kKvWidth; });
      }
      IssueLoads();
#pragma unroll
      for (const auto& batch : batches) pool.Add(batch.each);
    }
    return pool;
  }

  // `members` is how many the warps have pooled.
  ATTNPREP_DEVICE void Finish(const Token& token, int rank, int members,
                              const Pooling2 (&of_warp)[kWarps][kWarpLanes], Exchange& exchange,
                              const Context& context) const {
    const Output output = OutputOf(token, rank, context);
    const int column = output.emitter.column();
    Pooling2 all = Pooling2::Empty();
    bool whole = members == kRatio;
    if (kOnline) {
      const Earlier earlier = EarlierOf(token, members, column);
      all = earlier.pool;
      whole = !Lacks(earlier, token, members, column, context);
    }
    Pooling xs[kWarps], ys[kWarps];
#pragma unroll
    for (int i = 0; i < kWarps; ++i) {
      xs[i] = of_warp[i][Lane()].x;
      ys[i] = of_warp[i][Lane()].y;
    }
    all.x.Merge(xs);
    all.y.Merge(ys);
    exchange.Give(rank, Bits(KvEmitter::SquaresOfPart(all.Mean())));
    const auto* squares = reinterpret_cast<const float*>(exchange.Get());
    Emit(token, output, all, whole, squares, context);
    if (!kOnline || EndsGroup(token)) return;
    Save(all, token, StateOf(token, context, column == 0), column, whole);
  }
};

}  // namespace attnprep::kernels::cuda

#endif  // ATTNPREP_KERNELS_OPS_COMPRESS_RATIO128_CUH_
