#include <algorithm>
#include <bit>
#include <cuda/ptx>

#include "kernels/cuda/launch.cuh"
#include "kernels/ops/select_top_k/map_row.cuh"
#include "kernels/ops/select_top_k/tiles.cuh"

namespace attnprep::kernels::cuda {
namespace {

// A cluster for each token. Its blocks select from a run of tiles each, and the first one merges
// their shortlists and runs the maps.
//
// Each block passes the cluster's two barriers whatever it reads from memory: the first when its
// shortlist is finished, and the second when that is needed no more.
template <typename Tiles>
struct SelectTopKTask : Task<SelectTopK> {
  static constexpr int kThreads = kSelectThreads;
  // Rows are split while that leaves every block an SM of its own.
  static constexpr int32_t kSms = 128;
  static constexpr int32_t kTilesAhead = 2;

  explicit SelectTopKTask(const SelectTopK& params) : Task<SelectTopK>{.p = params} {
    const int64_t parts =
        std::min<int64_t>(kSms / p.tokens, CeilDiv(p.Entries(p.width), Selector::kTile));
    cluster = std::bit_floor<uint32_t>(std::clamp<int64_t>(parts, 1, Selector::kMaxParts));
    blocks = p.tokens * cluster;
  }

  ATTNPREP_DEVICE void Run(const Context& context, uint32_t block) const {
    __shared__ Selector::Shared shared;
    __shared__ int32_t shared_span[2];
    const int32_t parts = cluster, t = block / cluster, part = block % cluster;
    const IndexMap& last_map = p.maps[p.map_count > 1 ? 1 : 0];
    const int32_t request = last_map.requests.Or(t, kNone);
    // One thread decides, so that all take the same barriers even if the inputs change.
    if (threadIdx.x == 0) {
      const SelectTopK::Span own = p.SpanOf(t, context);
      shared_span[0] = own.first;
      shared_span[1] = own.size;
      CountIfFailed(own.status, context, part == 0);
    }
    BlockScan scan(shared.sums);
    Selector selector(shared, scan, p.top_k);
    __syncthreads();
    const SelectTopK::Span span = {shared_span[0], shared_span[1]};
    const Tiles tiles(p, t, span);
    if (part == 0) PrefetchTable(last_map.table, request, span.size * (p.map_count > 1 ? 4u : 1u));

    // With nothing to merge, the first block need not wait for the others before its own work.
    const bool alone = (part == 0) & (tiles.count() <= 1);
    if (parts > 1 && alone) Arrive(/*release=*/false);
    const int32_t each = (tiles.count() + parts - 1) / parts;
    Select(tiles, part * each, Min((part + 1) * each, tiles.count()), selector, context);
    if (parts > 1) {
      if (!alone) Arrive(/*release=*/part != 0);
      Wait();
      const bool merges = part == 0 && !alone;
      if (merges) {
        selector.Merge(parts, [&](int rank) -> const Selector::Shortlist& {
          return *static_cast<Selector::Shortlist*>(__cluster_map_shared_rank(&shared.list, rank));
        });
      }
      Arrive(/*release=*/merges);
    }
    if (part == 0) WriteRow(t, tiles, selector.size(), shared.list.indices, scan, context);
    if (parts > 1) Wait();
  }

 private:
  // A release waits for all earlier accesses, so it is only for those to a shared shortlist.
  ATTNPREP_DEVICE static void Arrive(bool release) {
    if (release) {
      ::cuda::ptx::barrier_cluster_arrive(::cuda::ptx::sem_release);
    } else {
      ::cuda::ptx::barrier_cluster_arrive(::cuda::ptx::sem_relaxed);
    }
  }
  ATTNPREP_DEVICE static void Wait() { ::cuda::ptx::barrier_cluster_wait(); }

  ATTNPREP_DEVICE static void Select(const Tiles& tiles, int32_t begin, int32_t end,
                                     Selector& selector, const Context& context) {
    uint32_t nans = 0;
    for (int32_t tile = begin + 1; tile < Min(begin + kTilesAhead, end); ++tile)
      tiles.PrefetchTile(tile);
#pragma unroll 1
    for (int32_t tile = begin; tile < end; ++tile) {
      if (tile + kTilesAhead < end) tiles.PrefetchTile(tile + kTilesAhead);
      uint32_t keys[Selector::kEach];
      nans += tiles.Load(tile, keys, context);
      selector.Offer(keys, tiles.First(tile));
    }
    selector.Finish();
    context.CountIf(nans > 0, Fault::kNonFinite, nans);
  }

  // `list` is the shortlist, and becomes the result.
  ATTNPREP_DEVICE void WriteRow(int32_t t, const Tiles& tiles, int32_t selected, int32_t* list,
                                BlockScan& scan, const Context& context) const {
    __syncthreads();
    for (int32_t j = threadIdx.x; j < p.top_k; j += kThreads) {
      list[j] = tiles.Result(j, list, selected);
      p.out.At<int32_t>(t)[j] = list[j];
    }
#pragma unroll 1
    for (int m = 0; m < p.map_count; ++m) {
      __syncthreads();
      const IndexMap& map = p.maps[m];
      const int32_t* from = m == 0 ? list : map.indices.At<int32_t>(t);
      // One pass covers V4-Flash's rows, or else the widest model's.
      if (map.columns <= kThreads) {
        MapRow<1>(map, t, from, scan, context);
      } else {
        MapRow<5>(map, t, from, scan, context);
      }
    }
  }
};

}  // namespace

int Launch(const SelectTopK& p, const LaunchTarget& to) {
  if (!p.plain()) return LaunchTasks(to, SelectTopKTask<EntryTiles>(p));
  return p.bf16 ? LaunchTasks(to, SelectTopKTask<ScoreTiles<true>>(p))
                : LaunchTasks(to, SelectTopKTask<ScoreTiles<false>>(p));
}

}  // namespace attnprep::kernels::cuda
