#include <algorithm>
#include <bit>
#include <cuda/ptx>

#include "kernels/cuda/launch.cuh"
#include "kernels/ops/select_top_k/direct_map.cuh"
#include "kernels/ops/select_top_k/map_row.cuh"
#include "kernels/ops/select_top_k/row_reader.cuh"

namespace attnprep::kernels::cuda {
namespace {

// A cluster for each token. A short row is its first block's alone. Of a long one each block lists
// a part, and the first merges the lists. It reads the row again with no bound if the guess let
// fewer than K pass.
//
// Each block arrives at the cluster's two barriers whatever it reads from memory: the first when
// its list is finished, and the second when that is needed no more.
template <typename Source>
struct SelectTopKTask : Task<SelectTopK> {
  using List = Shortlist<Source>;

  struct Shared {
    typename List::Shared list;
    SelectTopK::Span span;
    DirectMap map;
  };

  static constexpr int kThreads = kSelectThreads;
  static constexpr int kRegisters = 80;  // Shared memory leaves room for three blocks.
  static constexpr int kSharedBytes = sizeof(Shared);
  // Rows are split while that leaves every block an SM of its own.
  static constexpr int32_t kMaxBlocks = 128, kMaxParts = 8;
  // The most groups of a short row.
  static constexpr int32_t kShort = Source::kCheap ? List::kCapacity : List::kBest;

  bool eager;       // A row's first tile loads beside its length.
  bool vectorized;  // The result is stored in groups.
  bool direct;

  explicit SelectTopKTask(const SelectTopK& params)
      : Task<SelectTopK>{.p = params},
        eager(Source::kCheap && p.tokens <= kFewTokens && !p.starts.data),
        vectorized(p.top_k % Words::kSize == 0 && HoldsGroups(p.out)),
        direct(vectorized && p.map_count == 1 && DirectMap::Takes(p.maps[0])) {
    const bool splits = p.Entries(p.width) > kShort * Words::kSize;
    cluster =
        splits ? std::bit_floor<uint32_t>(std::clamp(kMaxBlocks / p.tokens, 1, kMaxParts)) : 1;
    blocks = p.tokens * cluster;
  }

  ATTNPREP_DEVICE void Run(const Context& context, uint32_t block) const {
    Shared& shared = DynamicShared<Shared>();
    const int32_t parts = cluster, t = block >> __popc(parts - 1), part = block & (parts - 1);
    const auto in_order = [](int32_t group) { return group; };
    SelectTopK::Faults faults;
    TileShare first_tile;
    const Source source = [&] {
      if constexpr (Source::kCheap) {
        Source row(p, t, {.size = p.width});
        first_tile = List::Load(row, eager & (part == 0) ? row.groups() : 0, in_order, faults);
        Plan(t, part, shared, context);
        if (!eager) return Source(p, t, shared.span);
        row.Resize(shared.span.size, p.top_k);
        return row;
      } else {
        Plan(t, part, shared, context);
        return Source(p, t, shared.span);
      }
    }();
    const int32_t groups = source.groups();

    List list(shared.list);
    float bound = -INFINITY;
    if (groups <= kShort) [[likely]] {
      if (parts > 1) Arrive();
      if (part != 0) return Serve();
      if (eager) list.Append(source, first_tile, groups, in_order, faults);
      const int32_t done = eager ? List::kTile : 0;
      AppendAll(source, groups - done, [&](int32_t i) { return done + i; }, list, faults);
      if (parts > 1) {
        Wait();
        Arrive();
      }
    } else {
      const int32_t each = (groups + parts - 1) >> __popc(parts - 1);
      const int32_t begin = part * each, end = Min(begin + each, groups);
      bound = GuessBound(source, p.top_k, begin, end, list);
      ReadRow(source, p.top_k, begin, end, bound, list, faults);
      if (part != 0) {
        list.Publish(p.top_k);
        faults.Count(context);
        ReleaseList();
        Arrive();
        return Serve();
      }
      if (parts > 1) {
        Arrive();
        Wait();
#pragma unroll 1
        for (int next = 1; (next = list.Merge(next, parts)) < parts;) list.Trim(p.top_k);
        Arrive();
      }
    }
    shared.map.PrefetchTable(source.size());  // The barrier's wait empties L1.

    int32_t chosen;
#pragma unroll 1
    while ((chosen = list.Choose(p.top_k)) < p.top_k && bound > -INFINITY) [[unlikely]] {
      SelectTopK::Faults counted;
      list.Clear();
      ReadRow(source, p.top_k, 0, groups, bound = -INFINITY, list, counted);
    }
    WriteRow(t, source, list, chosen, shared.map, context);
    faults.Count(context);
  }

 private:
  ATTNPREP_DEVICE static void Arrive() {
    ::cuda::ptx::barrier_cluster_arrive(::cuda::ptx::sem_relaxed);
  }
  ATTNPREP_DEVICE static void Wait() { ::cuda::ptx::barrier_cluster_wait(); }
  // The barrier's own release would wait for all earlier accesses, and not only the list's.
  ATTNPREP_DEVICE static void ReleaseList() {
    namespace ptx = ::cuda::ptx;
    ptx::fence_sync_restrict(ptx::sem_release, ptx::space_shared, ptx::scope_cluster);
  }
  // After the first arrival: keeps this block's list for as long as the first block may read it.
  ATTNPREP_DEVICE static void Serve() {
    Wait();
    Arrive();
    Wait();
  }

  // One warp decides each matter, so that all take the same barriers even if the inputs change.
  ATTNPREP_DEVICE void Plan(int32_t t, int32_t part, Shared& shared, const Context& context) const {
    if (const int warp = UniformWarp(); warp == 0) {
      const SelectTopK::Span span = p.SpanOf(t, context);
      shared.span = span;
      CountIfFailed(span.status, context, (part | Lane()) == 0);
    } else if (warp == 1 && part == 0) {
      shared.map = direct ? DirectMap::Of(p.maps[0], t, context) : DirectMap{};
    } else if (warp == 2) {
      shared.list.published = 0;
    }
    __syncthreads();
  }

  // Writes the result and its maps.
  ATTNPREP_DEVICE void WriteRow(int32_t t, const Source& source, List& list, int32_t chosen,
                                const DirectMap map, const Context& context) const {
    const bool selects = source.groups() > 0;
    const int32_t size = selects ? chosen : source.size();
    const auto result = [&](int32_t j) {
      return j >= size ? kNone : selects ? source.IndexOf(list.Chosen(j)) : j;
    };
    int32_t* out = p.out.At<int32_t>(t);
    if (vectorized) [[likely]] {
      const bool failed = WriteGroups(result, out, map);
      if (p.map_count == 0) return;
      if (map.out) [[likely]] {
        const IndexMap& first = p.maps[0];
#pragma unroll 1
        for (int32_t j = p.top_k + threadIdx.x; j < first.columns; j += kThreads)
          Write(map.out + j, kNone);
        if (threadIdx.x == 0) first.Finish(t, {}, {}, size);
        if (!__syncthreads_or(failed)) return;
      }
    } else {
#pragma unroll 1
      for (int32_t j = threadIdx.x; j < p.top_k; j += kThreads) out[j] = result(j);
    }
#pragma unroll 1
    for (int m = 0; m < p.map_count; ++m) {
      __syncthreads();
      MapRow<3>(p.maps[m], t, list.scan(), context);
    }
  }

  // Returns whether an entry of this thread's has no direct slot.
  template <typename Result>
  ATTNPREP_DEVICE bool WriteGroups(Result result, int32_t* out, const DirectMap& map) const {
    constexpr int kRounds = SelectTopK::kMaxTopK / Words::kSize / kThreads;
    const auto column = [](int round) -> int32_t {
      return (round * kThreads + threadIdx.x) * Words::kSize;
    };
    const auto write = [](int32_t* to, const Words& words) {
      Write(to, uint4{words.v[0], words.v[1], words.v[2], words.v[3]});
    };
    Words entries[kRounds], pages[kRounds];
    bool failed = false;
#pragma unroll
    for (int round = 0; round < kRounds && column(round) < p.top_k; ++round) {
#pragma unroll
      for (int i = 0; i < Words::kSize; ++i) entries[round].v[i] = result(column(round) + i);
      pages[round] = map.PagesOf(entries[round]);
      write(out + column(round), entries[round]);
    }
#pragma unroll
    for (int round = 0; round < kRounds && column(round) < p.top_k && map.out; ++round)
      write(map.out + column(round), map.Slots(entries[round], pages[round], failed));
    return failed;
  }
};

}  // namespace

int Launch(const SelectTopK& p, const LaunchTarget& to) {
  if (!p.plain()) return LaunchTasks(to, SelectTopKTask<EntrySource>(p));
  if (p.bf16) return LaunchTasks(to, SelectTopKTask<ScoreSource<true>>(p));
  return LaunchTasks(to, SelectTopKTask<ScoreSource<false>>(p));
}

}  // namespace attnprep::kernels::cuda
