// The task that writes the rows of an index map, of any kind.
#ifndef ATTNPREP_KERNELS_OPS_INDEX_MAP_TASK_CUH_
#define ATTNPREP_KERNELS_OPS_INDEX_MAP_TASK_CUH_

#include <bit>

#include "kernels/cuda/prefetch.cuh"
#include "kernels/cuda/specialized.cuh"
#include "kernels/ops/index_map/vectorized.cuh"

namespace attnprep::kernels::cuda {

// kWarps warps take a row, in passes of kEach columns a lane. Several warps are for few rows.
template <IndexMap::Kind kKind, int kWarps, int kEach>
struct IndexMapTask : Task<IndexMap> {
  using Kind = IndexMap::Kind;

  static constexpr bool kFewRows = kWarps > 1;
  static constexpr bool kTopK = kKind == Kind::kTopK;
  static constexpr bool kListed = kKind != Kind::kWindow && kKind != Kind::kCompressed;
  static constexpr bool kLooksUp = kKind != Kind::kCombined && kKind != Kind::kPools;
  static constexpr bool kMayVectorize = !kFewRows && kLooksUp;
  static constexpr int kRowThreads = kWarps * kWarpLanes;
  static constexpr int kWarpColumns = kEach * kWarpLanes;
  static constexpr int kPassColumns = kWarps * kWarpColumns;

  // Only a row whose entries are counted needs its warps in one block.
  static constexpr bool kCounts = kKind != Kind::kPools;

  static constexpr int kThreads = kFewRows && kCounts ? kRowThreads : kBlockThreads;
  static constexpr int kRegisters = kFewRows || kEach > 8 ? 64 : 48;
  // With 32, the warps of 8,192 runs are all on the GPU at once.
  static constexpr int kSpecializedRegisters = kListed || kFewRows ? kRegisters : 32;

  using Vectorized = VectorizedMap<kListed>;

  bool one_pass;
  // A top-k's entries are anywhere in the request's row of the table. For few rows, that row loads
  // beside them into shared memory, if it fits a pass and a lookup is only a shift and a mask.
  bool stages;
  Vectorized vectorized;

  explicit IndexMapTask(const Params& params)
      : Task{.blocks =
                 static_cast<uint32_t>(CeilDiv(int64_t{params.tokens} * kRowThreads, kThreads)),
             .prefetch_warps = PrefetchWarps(params.tokens),
             .p = params},
        one_pass(p.columns <= kPassColumns),
        stages(one_pass && p.table.width <= kPassColumns &&
               std::has_single_bit(p.table.page_rows.value()) && p.table.column_mask == ~0u &&
               uint64_t{p.table.page_rows.value()} * kPassColumns <= INT32_MAX &&
               !p.table.slot_map.data && p.table.shift == 0 && p.ranks.value() == 1),
        vectorized(p) {}

  ATTNPREP_HD void Assume(Assumptions& assumptions) {
    if (kFewRows) assumptions.Is(one_pass, true);
    assumptions.Is(p.kind, kKind);
    if (!kCounts) assumptions.Is(p.compact, false);
    assumptions.Is(p.ranks, Divisor());
    p.table.page_rows.IsPowerOfTwo(assumptions);
    assumptions.Dense(p.requests, p.positions, p.live.flags, p.live.slots, p.lengths,
                      p.query_starts, p.seq_lens, p.gather_lens);
    assumptions.Absent(p.prefill_request, p.prefill_starts);
    assumptions.Direct(p.table);
    if (kTopK) assumptions.Is(p.table.column_mask, ~0u);
  }

  ATTNPREP_DEVICE void PrefetchFor(int32_t t) const {
    if (kKind == Kind::kCombined && t == 0)
      PrefetchVectors(p.query_starts, p.seq_lens, p.gather_lens);
    if (t < p.live.slots.size) Prefetch(&p.live.slots[t]);
    if (t < p.live.flags.size) Prefetch(&p.live.flags[t]);
    const int32_t request = p.requests.Or(t, kNone);
    const int64_t position = p.positions.Or(t, 0);
    if (!kLooksUp || !p.table.Has(request)) return;
    if (kKind == Kind::kWindow) {
      const uint32_t column = p.table.Column(position - p.window * Lane() / (kWarpLanes - 1));
      if (column < p.table.width) Prefetch(p.table.Row(request) + column);
    } else if (constexpr uint32_t kMaxWidth = 4096; p.table.width <= kMaxWidth) {
      PrefetchLines(p.table.Row(request), p.table.width * sizeof(int32_t));
    }
  }

  ATTNPREP_DEVICE void Run(const Context& context, uint32_t block) const {
    constexpr bool kOwnBlock = kThreads == kRowThreads;
    const uint32_t warp = kOwnBlock ? UniformWarp() : GridWarp(block);
    const int32_t t = kOwnBlock ? block : warp / kWarps;
    if (!kOwnBlock && t >= p.tokens) return;
    const int32_t in_row = kOwnBlock ? warp : warp % kWarps, first = in_row * kWarpColumns;

    if (!kFewRows && !kListed) PrefetchRun(t, p.requests, p.positions, p.live.flags, p.live.slots);
    if (kMayVectorize && vectorized.fits()) return RunVectorized(t, context);

    // The first entries load while their number and their target do.
    constexpr int32_t kShift = kKind == Kind::kPools ? 2 : 0;
    Values values = Load(ListOf({.list = p.indices.data ? p.indices.At<int32_t>(t) : nullptr,
                                 .listed = p.top_k << kShift,
                                 .shift = kShift},
                                first));
    // In a decode batch a token's number is mostly its request's, so that row can load as well.
    const int32_t* likely = kTopK && kFewRows && p.table.Has(t) ? p.table.Row(t) : nullptr;
    Values from_table = LoadTableRow(likely);
    const Addresses addresses = AddressesFor(t, context);
    if (!kTopK) from_table = LoadPagesOfRun(addresses, first);
    if (kTopK && addresses.target.table != likely)
      from_table = LoadTableRow(addresses.target.table);

    const int32_t size = addresses.entries.size(), place = in_row * kWarpLanes + Lane();
    int32_t valid = size;
    if (!kListed && kFewRows && one_pass && !p.table.slot_map.data &&
        StoreRun(addresses, first, from_table)) {
      if (place == 0) Finish(t, addresses, valid, context);
      return;
    }
    if (kTopK && kFewRows && stages && LookUpAll(from_table, addresses, first, values)) {
      values.StoreFirst(size - first, addresses.out + first);
    } else {
      valid = MapRow(addresses, 0, first, values, from_table, context);
    }

#pragma unroll 1
    for (int32_t j = (p.compact ? valid : size) + place; j < p.columns; j += kRowThreads)
      Write(addresses.out + j, kNone);
    if (place == 0) Finish(t, addresses, valid, context);
  }

 private:
  using Values = Columns<kEach>;
  using Mode = IndexMap::Target::Mode;

  // Where a lane's listed entries of one pass are.
  struct List {
    const int32_t* first;
    int32_t left;  // Columns from that one to the end of the list.
  };

  struct Addresses {
    IndexMap::Entries entries;
    IndexMap::Target target;
    int32_t* out;
  };

  // For the pass in which this warp starts at column `first`, as in the methods below.
  ATTNPREP_DEVICE static List ListOf(const IndexMap::Entries& entries, int32_t first) {
    const int32_t j = first + Lane();
    return {PinInRegister(entries.list + (j >> entries.shift)),
            entries.list ? entries.listed - j : 0};
  }
  ATTNPREP_DEVICE static Values Load(const List& list) {
    if (!kListed) return {};
    return Values::template Load<kWarpLanes / (kKind == Kind::kPools ? 4 : 1)>(list.first,
                                                                               list.left);
  }
  ATTNPREP_DEVICE static Values RunOf(const IndexMap::Entries& entries, int32_t first) {
    return Values::Make(
        [&](int i) { return IndexMap::RunEntry(entries, first + Lane() + i * kWarpLanes); });
  }

  ATTNPREP_DEVICE Addresses AddressesFor(int32_t t, const Context& context) const {
    const IndexMap::Token token = p.TokenAt(t, context);
    const IndexMap::Entries entries = p.EntriesOf(kKind, t);
    return {entries, p.TargetOf(kKind, token, entries), p.out.At<int32_t>(t)};
  }

  // These two are only for few rows. This thread's share of a row of the table, which may be null.
  ATTNPREP_DEVICE Values LoadTableRow(const int32_t* row) const {
    if (!kFewRows || !kTopK) return {};
    const int32_t left = row && stages ? p.table.width - threadIdx.x : 0;
    return Values::Make([&](int i) {
      return ReadOr(i * kThreads < left, row + threadIdx.x + i * kThreads, kNone);
    });
  }
  ATTNPREP_DEVICE Values LoadPagesOfRun(const Addresses& addresses, int32_t first) const {
    if (!kFewRows || !kLooksUp) return {};
    const bool has_table = addresses.target.mode == Mode::kSlots;
    return RunOf(has_table ? addresses.entries : IndexMap::Entries{}, first)
        .Pages(p.table, addresses.target.table);
  }

  // If every entry of the row has a slot, as in any long context, it replaces them by their slots
  // and returns true, in a third of MapRow's instructions.
  ATTNPREP_DEVICE bool LookUpAll(const Values& pages, const Addresses& addresses, int32_t first,
                                 Values& values) const {
    constexpr uint32_t kWidth = kTopK && kFewRows ? kPassColumns : 0;
    __shared__ int32_t first_slots[kWidth + 1];
    Values::Each([&](int i) {
      const uint32_t page = pages.v[i];
      first_slots[threadIdx.x + i * kThreads] =
          page < p.table.pages ? page * p.table.page_stride_rows : INT32_MIN;
    });
    if (threadIdx.x == 0) first_slots[kWidth] = INT32_MIN;
    const uint32_t in_page = p.table.page_rows.value() - 1, shift = __popc(in_page);
    __barrier_sync(0);
    const uint32_t last = addresses.entries.bound - 1;
    int32_t signs = 0;
    const Values slots = Values::Make([&](int i) {
      const uint32_t entry = values.v[i];
      const int32_t slot = first_slots[min(entry >> shift, kWidth)] + (entry & in_page);
      if (i * kWarpLanes < p.top_k - first - Lane()) signs |= slot | (last - entry);
      return slot;
    });
    if (__syncthreads_or(signs < 0)) return false;
    values = slots;
    return true;
  }

  // Stores a whole row as if every entry of its run had a slot, and returns whether all do. The
  // stores need not wait for a count, as MapRow's must.
  ATTNPREP_DEVICE bool StoreRun(const Addresses& addresses, int32_t first,
                                const Values& pages) const {
    const Values rows = RunOf(addresses.entries, first);
    bool failed = false;
    const Values slots = Values::Make([&](int i) {
      const bool found = static_cast<uint32_t>(pages.v[i]) < p.table.pages;
      failed |= !found & (rows.v[i] >= 0);
      return found ? p.table.Slot(pages.v[i], rows.v[i]) : kNone;
    });
    slots.StoreFirst(p.columns - first, addresses.out + first);
    return !__syncthreads_or(failed);
  }

  ATTNPREP_DEVICE void RunVectorized(int32_t t, const Context& context) const {
    const auto loaded = kListed ? Vectorized::Load(p.indices.At<int32_t>(t), p.top_k)
                                : typename Vectorized::Loaded{};
    const Addresses addresses = AddressesFor(t, context);
    const int32_t size = addresses.entries.size();
    int32_t valid = 0;
    if (addresses.target.mode == Mode::kSlots)
      valid =
          vectorized.Map(addresses.entries, loaded, p.table, addresses.target.table, addresses.out);
    if (valid < size)
      valid = MapRow(addresses, valid, valid, Load(ListOf(addresses.entries, valid)), {}, context);
    Vectorized::Pad(addresses.out, p.compact ? valid : size, p.columns);
    if (Lane() == 0) Finish(t, addresses, valid, context);
  }

  ATTNPREP_DEVICE void Finish(int32_t t, const Addresses& addresses, int32_t valid,
                              const Context& context) const {
    CountIfFailed(addresses.target.status, context);
    p.Finish(t, addresses.entries, addresses.target, valid);
  }

  // Translates and stores a row's entries from column `done` on. Those before it are valid. Returns
  // how many are in all.
  ATTNPREP_DEVICE int32_t MapRow(const Addresses& addresses, int32_t done, int32_t first,
                                 Values values, const Values& from_table,
                                 const Context& context) const {
    const int32_t size = addresses.entries.size();
    int32_t valid = done;
    for (int32_t pass = done;;) {
      const int32_t own = __reduce_add_sync(
          kAllLanes, Translate(addresses, first, kFewRows && !kListed && pass == 0, from_table,
                               values, context));
      const int32_t columns = Min(size - first, kWarpColumns);
      if (!p.compact) values.StoreFirst(columns, addresses.out + first);
      const int32_t before = kCounts ? Advance(own, pass == 0, valid) : 0;
      if (p.compact)
        own < columns ? values.StoreValid(addresses.out + before)
                      : values.StoreFirst(columns, addresses.out + before);
      pass += kPassColumns;
      if (one_pass || pass >= size) return valid;
      first += kPassColumns;
      values = Load(ListOf(addresses.entries, first));
    }
  }

  // Leaves each value a result or kNone, and returns the number of results.
  ATTNPREP_DEVICE int32_t Translate(const Addresses& addresses, int32_t first, bool has_pages,
                                    const Values& pages, Values& values,
                                    const Context& context) const {
    const IndexMap::Entries& entries = addresses.entries;
    if (addresses.target.mode == Mode::kEmpty) {
      values = Values::Make([](int) { return kNone; });
      return 0;
    }
    if (!kListed) values = RunOf(entries, first);
    if (kTopK) {
      values = Values::Make([&](int i) { return IndexMap::ListedEntry(entries, 0, values.v[i]); });
      values.DropFailed(Fault::kIndex, context);
    }
    if (kLooksUp && addresses.target.mode == Mode::kSlots) {
      if (kTopK && p.ranks.value() > 1)
        values = Values::Make([&](int i) { return p.OwnRow(values.v[i]); });
      return values.ToSlots(
          p.table, has_pages ? pages : values.Pages(p.table, PinInRegister(addresses.target.table)),
          context);
    }
    if (kTopK) {
      values = Values::Make([&](int i) { return p.GatheredRow(addresses.target, values.v[i]); });
    } else if (kListed) {
      const int32_t j = first + Lane();
      const Values run = RunOf(entries, first);
      values = Values::Make([&](int i) {
        const int32_t listed = entries.list ? values.v[i] : j + i * kWarpLanes;
        return i * kWarpLanes < entries.listed - j ? IndexMap::ListedEntry(entries, j, listed)
                                                   : run.v[i];
      });
    }
    return values.DropFailed(Fault::kIndex, context);
  }

  // Adds the pass's valid entries to `valid`, and returns how many precede this warp's `own`. Every
  // warp has loaded its entries by then, so the output may be the input.
  ATTNPREP_DEVICE static int32_t Advance(int32_t own, bool first_pass, int32_t& valid) {
    const int32_t earlier = valid;
    if constexpr (kWarps == 1) {
      valid += own;
      return earlier;
    } else {
      __shared__ int32_t counts[kWarps];
      if (!first_pass) __syncthreads();  // The last pass's counts have been read.
      if (Lane() == 0) counts[Warp()] = own;
      __syncthreads();
      const int32_t count = Lane() < kWarps ? counts[Lane()] : 0;
      valid += __reduce_add_sync(kAllLanes, count);
      return earlier + __reduce_add_sync(kAllLanes, Lane() < Warp() ? count : 0);
    }
  }
};

}  // namespace attnprep::kernels::cuda

#endif  // ATTNPREP_KERNELS_OPS_INDEX_MAP_TASK_CUH_
