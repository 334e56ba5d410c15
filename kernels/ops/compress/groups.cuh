// What the compressors' tasks share: finding the tokens with work, and saving their rows.
#ifndef ATTNPREP_KERNELS_OPS_COMPRESS_GROUPS_CUH_
#define ATTNPREP_KERNELS_OPS_COMPRESS_GROUPS_CUH_

#include "kernels/cuda/prefetch.cuh"
#include "kernels/cuda/specialized.cuh"
#include "kernels/ops/compress/op.h"

namespace attnprep::kernels::cuda {

using Token = Groups::Token;

// Up to this many tokens may be a decode batch, in which all have work.
inline constexpr int32_t kDecodeTokens = 512;

// Only the device knows which tokens end a group or are saved, so each worker, a warp or a block,
// looks at several. A decode batch gets a worker for each token.
class Workers {
 public:
  Workers() = default;

  // Each worker gets `each` neighbours.
  static Workers InRuns(int32_t tokens, int32_t each) {
    if (tokens <= kDecodeTokens) each = 1;
    return Workers(tokens, CeilDiv(tokens, each), each, each, 1);
  }

  // Worker w gets the tokens w, w + count, and so on, which spreads a run of tokens with work.
  static Workers InTurns(int32_t tokens) {
    const int32_t count = tokens <= kDecodeTokens
                              ? tokens
                              : std::max<int32_t>(kDecodeTokens, CeilDiv(tokens, kWarpLanes)) | 1;
    return Workers(tokens, count, CeilDiv(tokens, count), 1, count);
  }

  ATTNPREP_HD int32_t count() const { return count_; }

  ATTNPREP_HD bool ManyTokensEach() const { return each_ > 1; }

  ATTNPREP_HD void OneTokenEach(Assumptions& assumptions) {
    assumptions.Is(each_, 1);
    assumptions.Is(between_workers_, 1);
  }

  // Calls `work(t)` with the whole warp for the worker's tokens. It may leave out those that
  // `wanted` does not pick; a worker's only token is not asked about, which saves a round of loads.
  template <typename Wanted, typename Work>
  ATTNPREP_DEVICE void ForEach(int32_t worker, Wanted wanted, Work work) const {
    if (worker >= count_) return;
    const int32_t first = worker * between_workers_;
    uint32_t lanes = 1;
    if (each_ > 1) {
      const int32_t t = first + Lane() * between_tokens_;
      lanes = __ballot_sync(kAllLanes, Lane() < each_ && t < tokens_ && wanted(t));
    }
    for (; lanes != 0; lanes &= lanes - 1) work(first + (__ffs(lanes) - 1) * between_tokens_);
  }

 private:
  Workers(int32_t tokens, int32_t count, int32_t each, int32_t between_workers,
          int32_t between_tokens)
      : tokens_(tokens),
        count_(count),
        each_(each),
        between_workers_(between_workers),
        between_tokens_(between_tokens) {}

  int32_t tokens_ = 0;
  int32_t count_ = 0;
  int32_t each_ = 1;
  int32_t between_workers_ = 1;
  int32_t between_tokens_ = 1;
};

ATTNPREP_HD void AssumeGroups(Groups& groups, int32_t ratio, bool overlap,
                              Assumptions& assumptions) {
  assumptions.Is(groups.ratio, ratio);
  assumptions.Is(groups.overlap, overlap);
  assumptions.Dense(groups.positions, groups.requests, groups.slots, groups.state_slots);
  assumptions.Direct(groups.state_table);
  if (ratio == 4) assumptions.Is(groups.state.encoding.format, SavedInputs::kId);
}

ATTNPREP_DEVICE void PrefetchRun(uint32_t worker, const Groups& groups) {
  PrefetchRun(worker, groups.positions, groups.requests, groups.slots, groups.state_slots);
}

// Calls `save(load(t), state_row)` with the whole warp for each of the worker's tokens that is
// saved. That returns the row's head to the leader, which also keeps the stamps.
template <typename Load, typename Save>
ATTNPREP_DEVICE void ForEachSaved(const Groups& groups, const Workers& workers, int32_t worker,
                                  const Context& context, bool is_leader, Load load, Save save) {
  const bool stamps = __any_sync(kAllLanes, is_leader);
  const auto wanted = [&](int32_t t) {
    if (stamps) groups.StampIfSkipped(t, context);
    return groups.Saves(groups.At(t)) || groups.HasBadPosition(groups.At(t));
  };
  workers.ForEach(worker, wanted, [&](int32_t t) {
    const Token token = groups.At(t);
    int64_t slot = groups.state_slots.Or(t, kNone);
    Pages::Bans bans = groups.state.BansOf(context);
    const auto loaded = load(t);
    IssueLoads(slot, bans.abort, bans.admitted);
    const bool saves = groups.Saves(token, slot);
    const auto [to, status] = groups.state.DestinationOf(slot, bans);
    if (saves & (to.values != nullptr)) [[likely]] {
      const uint64_t head = save(loaded, reinterpret_cast<float*>(to.values));
      if (is_leader) groups.Stamp(slot, token.position, head);
    } else if (is_leader) {
      CountIfFailed(status, context, saves);
      context.CountIf(groups.HasBadPosition(token), Fault::kPosition);
      groups.StampIfSkipped(t, context);
    }
  });
}

// Copies the kv_score rows that are saved. One warp for each 2 KB of a worker's rows.
class RowSaver {
 public:
  RowSaver() = default;
  explicit RowSaver(const Groups& groups)
      : workers_(Workers::InTurns(groups.tokens)), parts_(groups.state.width / kPart) {}

  ATTNPREP_HD int32_t warps() const { return workers_.count() * parts_.value(); }
  ATTNPREP_HD void OneTokenEach(Assumptions& assumptions) { workers_.OneTokenEach(assumptions); }

  ATTNPREP_DEVICE void Run(const Compress& p, const Context& context, int32_t warp) const {
    const int column = parts_.Remainder(warp) * kPart + 4 * Lane();
    struct Part {
      uint4 bits[kLoads];
    };
    const auto load = [&](int32_t t) {
      const float* from = p.kv_score.At<float>(t) + column;
      Part part;
#pragma unroll
      for (int i = 0; i < kLoads; ++i)
        part.bits[i] = __ldcg(reinterpret_cast<const uint4*>(from) + i * kWarpLanes);
      return part;
    };
    const auto save = [&](const Part& part, float* to) {
#pragma unroll
      for (int i = 0; i < kLoads; ++i) Write(to + column + i * 4 * kWarpLanes, part.bits[i]);
      return part.bits[0].x | uint64_t{part.bits[0].y} << 32;
    };
    ForEachSaved(p.groups, workers_, parts_.Quotient(warp), context, column == 0, load, save);
  }

 private:
  static constexpr int kLoads = 4;
  static constexpr int kPart = kLoads * 4 * kWarpLanes;

  Workers workers_;
  Divisor parts_;
};

// The search for the member `back` positions before token `t`, if that emits a row to `pages`. It
// takes two trips to memory. The second is under way once this is made, and Saved waits for it.
struct MemberSearch {
  ATTNPREP_DEVICE MemberSearch(const Groups& groups, const Pages& pages, int32_t t, int32_t back,
                               const Context& context)
      : token(groups.At(t)), slot(groups.slots.Or(t, kNone)), bans(pages.BansOf(context)) {
    const Token member = groups.Near(t, -back);
    IssueLoads(slot, bans.abort, bans.admitted);
    emits = groups.Emits(token, slot);
    in_step = emits & Groups::Apart(token, member, -back);
    lookup = groups.LookUpSaved(token, back, emits & !in_step);
    IssueLoads(lookup.page);
  }

  // As Groups::Saved. What is loaded before it does not wait.
  ATTNPREP_DEVICE int32_t Saved(const Groups& groups) {
    IssueLoads(lookup.page);
    return groups.state_table.SlotOf(lookup);
  }

  Token token;
  int64_t slot;
  Pages::Bans bans;
  bool emits;
  bool in_step;
  BlockTable::Lookup lookup;
};

// Groups::Inspect and Lacks, with two registers between them. Lanes that are 8 apart have the same
// member, and each reads one word.
class Inspection {
 public:
  ATTNPREP_DEVICE Inspection(const Groups& groups, int32_t slot, int32_t position)
      : position_(PinInRegister(slot < 0 ? slot : position)) {
    const int word = Lane() / kApart;
    const void* from = groups.stamps + slot;
    if (word >= 2) from = groups.state.At(slot).values;
    word_ = ReadOr((groups.stamps != nullptr) & (slot >= 0),
                   static_cast<const int32_t*>(from) + word % 2, 0);
  }

  // Whether any lane's member lacks its state. The whole warp calls it.
  ATTNPREP_DEVICE bool AnyLacks(const Groups& groups, const Context& context,
                                bool is_leader) const {
    const auto word = [&](int i) -> uint64_t {
      return __shfl_sync(kAllLanes, word_, Lane() % kApart + i * kApart);
    };
    Stamped found;
    if (groups.stamps) found = {word(0) | word(1) << 32, word(2) | word(3) << 32};
    return __any_sync(kAllLanes, groups.Lacks(position_, found, position_, context, is_leader));
  }

 private:
  static constexpr int kApart = 8;

  int32_t position_;  // Or the slot if that is negative: Lacks asks no more of a slot.
  uint32_t word_;
};

// The token of a prefetch warp. Its position is not one if it is padding.
ATTNPREP_DEVICE Token TokenToPrefetch(const Groups& groups, int32_t t) {
  const Token token = groups.At(t);
  const bool padding = (groups.slots.Or(t, kNone) & groups.state_slots.Or(t, kNone)) < 0;
  return {t, token.request, padding ? kNone : token.position};
}

// Prefetches the state saved for the `count` tokens before `token`.
ATTNPREP_DEVICE void PrefetchSaved(const Groups& groups, const Token& token, int count) {
#pragma unroll 4
  for (int back = 1 + Lane(); back <= count; back += kWarpLanes) {
    const int32_t slot = groups.Saved(token, back, true);
    if (slot >= 0) PrefetchBulk(groups.state.At(slot).values, groups.state.row.values);
    if (slot >= 0 && groups.stamps) Prefetch(groups.stamps + slot);
  }
}

}  // namespace attnprep::kernels::cuda

#endif  // ATTNPREP_KERNELS_OPS_COMPRESS_GROUPS_CUH_
