// Lists the entries of a long row that may be among its best, in one read.
//
// Only what reaches a bound is listed. The bound is guessed from a sample, and rises whenever the
// list is full. All threads of the block call these together.
#ifndef ATTNPREP_KERNELS_OPS_SELECT_TOP_K_ROW_READER_CUH_
#define ATTNPREP_KERNELS_OPS_SELECT_TOP_K_ROW_READER_CUH_

#include "kernels/ops/select_top_k/sample.h"
#include "kernels/ops/select_top_k/shortlist.cuh"

namespace attnprep::kernels::cuda {

// In groups: how far ahead of its loads a block brings a row into L2.
inline constexpr int32_t kPrefetchDistance = 4096;

// Appends `count` groups, all of which fit.
template <typename Source, typename GroupOf>
ATTNPREP_DEVICE void AppendAll(const Source& source, int32_t count, GroupOf group_of,
                               Shortlist<Source>& list, SelectTopK::Faults& faults) {
#pragma unroll 1
  for (int32_t done = 0; done < count; done += list.kTile) {
    const auto next = [&](int32_t i) { return group_of(done + i); };
    list.Append(source, list.Load(source, count - done, next, faults), count - done, next, faults);
  }
}

// A score that some more than K of the row's reach, unless the sample is very unlucky. Meanwhile
// the first of the groups from `begin` to `end` come into L2.
template <bool kBf16>
ATTNPREP_DEVICE float GuessBound(const ScoreSource<kBf16>& source, int32_t top_k, int32_t begin,
                                 int32_t end, Shortlist<ScoreSource<kBf16>>& list) {
  static_assert(Sample::kMost <= std::decay_t<decltype(list)>::kCapacity);
  const Sample sample(source.groups());
  SelectTopK::Faults ignored;
  // The groups that load later are asked for at once.
  for (uint32_t i = list.kTile + threadIdx.x; i < sample.size(); i += kSelectThreads)
    source.PrefetchLine(sample.Group(i));
  AppendAll(source, sample.size(), [&](uint32_t i) { return sample.Group(i); }, list, ignored);
  if (threadIdx.x == 0) source.PrefetchGroups(begin, Min(begin + kPrefetchDistance, end));
  // Neighbours' scores may be alike, so these are three deviations of groups and not six of scores.
  const float expected = __fdividef(top_k, sample.step());
  const float bound = list.Bound(expected + 6 * expected * rsqrtf(expected) + 8);
  list.Clear();
  return bound;
}

// Reads the groups from `begin` to `end`.
template <bool kBf16>
ATTNPREP_DEVICE void ReadRow(const ScoreSource<kBf16>& source, int32_t top_k, int32_t begin,
                             int32_t end, float bound, Shortlist<ScoreSource<kBf16>>& list,
                             SelectTopK::Faults& faults) {
  constexpr int32_t kTile = std::decay_t<decltype(list)>::kTile;
  const int32_t own = Warp() * kWarpLanes * TileShare::kGroups + Lane();
  const auto load = [&](int32_t first) {
    TileShare share;
#pragma unroll
    for (int g = 0; g < TileShare::kGroups; ++g)
      share.values[g] = source.Load(Min(first + own + g * kWarpLanes, end - 1), faults);
    return share;
  };
  // Each share loads while the one before is appended. Two take turns, which spares their copy.
  const auto append = [&](const TileShare& share, TileShare& next) {
    if (begin + kTile < end) next = load(begin + kTile);
    const int32_t ahead = begin + kPrefetchDistance + threadIdx.x * source.kLineGroups;
    if ((threadIdx.x < kTile / source.kLineGroups) & (ahead < end)) source.PrefetchLine(ahead);
    return list.AppendAbove(source, share, begin + own, end, bound) && (begin += kTile) < end;
  };
#pragma unroll 1
  while (begin < end) {
    if (bound == 0) bound = -0.f;  // For ShiftInLess.
    TileShare even = load(begin), odd;
#pragma unroll 1
    while (append(even, odd) && append(odd, even)) {
    }
    list.Seal(source, /*wants_nans=*/bound == -INFINITY, faults);
    // A later entry must beat the least, and not only equal it.
    if (begin < end) [[unlikely]]
      bound = fmaxf(bound, SelectTopK::ScoreOf(list.Trim(top_k) + 1));
  }
}

// Entries cost more to load than to choose among, so they have no bound. Each block trims its own.
ATTNPREP_DEVICE float GuessBound(const EntrySource&, int32_t, int32_t, int32_t,
                                 Shortlist<EntrySource>&) {
  return -INFINITY;
}

ATTNPREP_DEVICE void ReadRow(const EntrySource& source, int32_t top_k, int32_t begin, int32_t end,
                             float, Shortlist<EntrySource>& list, SelectTopK::Faults& faults) {
#pragma unroll 1
  while (begin < end) {
    const int32_t count = Min(list.room(), end - begin);
    AppendAll(source, count, [&](int32_t i) { return begin + i; }, list, faults);
    begin += count;
    if (list.groups() * Words::kSize > top_k) list.Trim(top_k);
  }
}

}  // namespace attnprep::kernels::cuda

#endif  // ATTNPREP_KERNELS_OPS_SELECT_TOP_K_ROW_READER_CUH_
