// The entries of a row that may be among its best, in a block's shared memory.
//
// Prefix sums give new entries their places, so the list is always in order of index. Ties
// therefore go to the lower index, and nothing is sorted. All threads of the block call every
// method together.
#ifndef ATTNPREP_KERNELS_OPS_SELECT_TOP_K_SHORTLIST_CUH_
#define ATTNPREP_KERNELS_OPS_SELECT_TOP_K_SHORTLIST_CUH_

#include "kernels/ops/select_top_k/chooser.cuh"

namespace attnprep::kernels::cuda {

// A thread's part of the groups that a block loads at once.
struct TileShare {
  static constexpr int kGroups = 4;
  Words values[kGroups];
};

template <typename Source>
class Shortlist {
 public:
  using Faults = SelectTopK::Faults;

  // In groups. A whole tile fits beside the best K.
  static constexpr int32_t kTile = TileShare::kGroups * kSelectThreads;
  static constexpr int32_t kBest = SelectTopK::kMaxTopK / Words::kSize;
  static constexpr int32_t kCapacity = Chooser<Source>::kMaxGroups;
  static_assert(kTile + kBest <= kCapacity);

  struct Shared {
    Words values[kCapacity];
    Words indices[kCapacity];
    typename Chooser<Source>::Shared chooser;
    int32_t published;
    uint32_t least_key;
  };

  ATTNPREP_DEVICE explicit Shortlist(Shared& shared, int32_t size = 0)
      : shared_(shared), chooser_(shared.chooser, shared.values), size_(size), sealed_(size) {}

  // In groups, like `count` below.
  ATTNPREP_DEVICE int32_t groups() const { return (size_ + Words::kSize - 1u) / Words::kSize; }
  ATTNPREP_DEVICE int32_t room() const { return kCapacity - groups(); }
  ATTNPREP_DEVICE void Clear() { size_ = sealed_ = 0; }
  ATTNPREP_DEVICE BlockScan& scan() { return chooser_.scan(); }

  // Loads the source's groups `group_of(i)`, for i below `count` and kTile.
  template <typename GroupOf>
  ATTNPREP_DEVICE static TileShare Load(const Source& source, int32_t count, GroupOf group_of,
                                        Faults& faults) {
    TileShare share;
#pragma unroll
    for (int n = 0; n < TileShare::kGroups; ++n) {
      const int32_t i = threadIdx.x + n * kSelectThreads;
      if (i < count) share.values[n] = source.Load(group_of(i), faults);
    }
    return share;
  }

  // Appends what Load gave for the same groups, or for more.
  template <typename GroupOf>
  ATTNPREP_DEVICE void Append(const Source& source, const TileShare& share, int32_t count,
                              GroupOf group_of, Faults& faults) {
    uint32_t suspects = 0;
#pragma unroll
    for (int n = 0; n < TileShare::kGroups; ++n) {
      const int32_t i = threadIdx.x + n * kSelectThreads;
      const uint32_t first = source.First(group_of(i));
      const Words indices = {{first, first + 1, first + 2, first + 3}};
      suspects |= ((i < count) & source.Suspect(share.values[n], indices)) << n;
      if (i >= count) continue;
      shared_.values[groups() + i] = share.values[n];
      shared_.indices[groups() + i] = indices;
    }
#pragma unroll 1
    while (suspects != 0)
      Mend(source, groups() + threadIdx.x + PopHighest(suspects) * kSelectThreads, true, faults);
    sealed_ = size_ += Min(count, kTile) * Words::kSize;
  }

  // Appends those of a tile's entries that are not below `bound`, unless they do not fit. This
  // thread's groups are a warp's width apart from `group` on, and those from `end` on do not count.
  // Seal must come before any other method.
  ATTNPREP_DEVICE bool AppendAbove(const Source& source, const TileShare& share, int32_t group,
                                   int32_t end, float bound) {
    // Each group has a byte of the mask and of the counts, so one sum over the warp serves all.
    uint32_t mask = 0;
#pragma unroll
    for (int g = TileShare::kGroups - 1; g >= 0; --g) {
      mask <<= 8 - Words::kSize;
#pragma unroll
      for (int i = Words::kSize - 1; i >= 0; --i)
        ShiftInLess(mask, Source::ScoreOf(share.values[g].v[i]), bound);
    }
    const uint32_t within = max(end - group + kWarpLanes - 1, 0) / uint32_t{kWarpLanes};
    mask = ~mask & __funnelshift_lc(0x0F0F0F0F, 0, 8 * within);
    const uint32_t pairs = mask - (mask >> 1 & 0x05050505);
    const uint32_t counts = (pairs & 0x03030303) + (pairs >> 2 & 0x03030303);
    const uint32_t through = SumThroughLane(counts);
    const uint32_t totals = __shfl_sync(kAllLanes, through, kWarpLanes - 1);
    const BlockScan::Sums sums = scan().OfWarps(__dp4a(through, 0x01010101u, 0u));
    if (size_ + sums.total > kCapacity * Words::kSize) return false;
    const uint32_t start = size_ + sums.before;
    size_ += sums.total;
#pragma unroll
    for (int g = 0; g < TileShare::kGroups; ++g) {
      if ((totals >> 8 * g & 0xFF) == 0) continue;
      const uint32_t earlier = __dp4a(totals, 0x01010101u & ((1u << 8 * g) - 1), start);
      uint32_t at = __dp4a(through - counts, 1u << 8 * g, earlier) * sizeof(uint32_t) +
                    __cvta_generic_to_shared(shared_.values);
#pragma unroll
      for (int i = 0; i < Words::kSize; ++i) {
        PushIf(mask & 1u << (8 * g + i), at, share.values[g].v[i],
               source.First(group) + g * kWarpLanes * Words::kSize + i);
      }
    }
    return true;
  }

  // Fills up the last group, and mends what AppendAbove has added. NaNs pass any bound.
  ATTNPREP_DEVICE void Seal(const Source& source, bool wants_nans, Faults& faults) {
    if (size_ + threadIdx.x < groups() * Words::kSize)
      At(shared_.indices, size_ + threadIdx.x) = ~0u;
    __syncthreads();
#pragma unroll 1
    for (int32_t group = sealed_ / uint32_t{Words::kSize} + threadIdx.x; group < groups();
         group += kSelectThreads) {
      if (source.Suspect(shared_.values[group], shared_.indices[group]))
        Mend(source, group, wants_nans, faults);
    }
    sealed_ = size_ = groups() * Words::kSize;
  }

  // A score that `wanted` of the entries reach, and few more unless they are equal. It may trim.
  ATTNPREP_DEVICE float Bound(int32_t wanted) {
    const float bound = chooser_.Bound(groups(), wanted);
    return isnan(bound) ? SelectTopK::ScoreOf(Trim(wanted)) : bound;
  }

  // Returns the number of the best `top_k`, whose indices Chosen then gives in order.
  ATTNPREP_DEVICE int32_t Choose(int32_t top_k) { return chooser_.Choose(groups(), top_k); }
  ATTNPREP_DEVICE int32_t Chosen(int32_t j) const { return At(shared_.indices, chooser_.Place(j)); }

  // Keeps the best `top_k`. Returns the least of their keys, or 0 if there are fewer.
  ATTNPREP_DEVICE uint32_t Trim(int32_t top_k) {
    // The shuffle tells the compiler that all lanes agree, as in UniformWarp.
    const int32_t kept = __shfl_sync(kAllLanes, TrimApart(shared_, size_, top_k), 0);
    sealed_ = size_ = (kept + Words::kSize - 1) & -Words::kSize;
    return kept == top_k ? __shfl_sync(kAllLanes, shared_.least_key, 0) : 0;
  }

  // Offers the list to Merge in the cluster's first block, where it must fit beside the best K.
  ATTNPREP_DEVICE void Publish(int32_t top_k) {
    if (room() < kBest) [[unlikely]]
      Trim(top_k);
    if (threadIdx.x == 0) shared_.published = groups();
  }

  // Appends the lists that the cluster's blocks from `part` on have published, as far as they fit.
  // Returns the next block. There are no more of them than warps, and their number is a power of 2.
  ATTNPREP_DEVICE int Merge(int part, int parts) {
    const auto list_of = [&](int rank) {
      return static_cast<const Shared*>(__cluster_map_shared_rank(&shared_, rank));
    };
    const uint32_t size = (Lane() >= part) & (Lane() < parts) ? list_of(Lane())->published : 0;
    const uint32_t through = SumThroughLane(size);
    const int next = Min<int>(__popc(__ballot_sync(kAllLanes, through <= room())), parts);
    const int own = Warp() & (parts - 1), warps = BlockScan::kWarps >> __popc(parts - 1);
    const int32_t count = own < next ? __shfl_sync(kAllLanes, size, own) : 0;
    const int32_t to = groups() + __shfl_sync(kAllLanes, through - size, own);
    const Shared* from = list_of(own);
    constexpr int kAtOnce = 4;
#pragma unroll 1
    for (int32_t first = (Warp() >> __popc(parts - 1)) * kWarpLanes + Lane(); first < count;
         first += kAtOnce * warps * kWarpLanes) {
      Words values[kAtOnce], indices[kAtOnce];
#pragma unroll
      for (int n = 0; n < kAtOnce; ++n) {
        const int32_t group = first + n * warps * kWarpLanes;
        if (group >= count) continue;
        values[n] = from->values[group];
        indices[n] = from->indices[group];
      }
#pragma unroll
      for (int n = 0; n < kAtOnce; ++n) {
        const int32_t group = first + n * warps * kWarpLanes;
        if (group >= count) continue;
        shared_.values[to + group] = values[n];
        shared_.indices[to + group] = indices[n];
      }
    }
    sealed_ = size_ += __shfl_sync(kAllLanes, through, next - 1) * Words::kSize;
    return next;
  }

 private:
  ATTNPREP_DEVICE static uint32_t& At(Words* words, int32_t place) {
    return reinterpret_cast<uint32_t*>(words)[place];
  }

  ATTNPREP_DEVICE void Mend(const Source& source, int32_t group, bool wants_nans, Faults& faults) {
    shared_.values[group] =
        source.Mend(shared_.values[group], shared_.indices[group], wants_nans, faults);
  }

  // Three predicated instructions, where the compiler would branch. `at` is a shared address.
  ATTNPREP_DEVICE static void PushIf(uint32_t condition, uint32_t& at, uint32_t value,
                                     uint32_t index) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %1, 0; @p st.shared.u32 [%0], %2;"
        "  @p st.shared.u32 [%0 + %4], %3; @p add.u32 %0, %0, 4; }"
        : "+r"(at)
        : "r"(condition), "r"(value), "r"(index), "n"(offsetof(Shared, indices))
        : "memory");
  }

  // It is long and seldom needed, so all callers share one copy. Returns the number kept.
  __device__ __noinline__ static int32_t TrimApart(Shared& shared, int32_t size, int32_t top_k) {
    __builtin_assume(__isShared(&shared));
    Shortlist list(shared, size);
    __syncthreads();
    if (threadIdx.x == 0) shared.least_key = UINT32_MAX;
    const int32_t kept = list.Choose(top_k);
    uint32_t least = UINT32_MAX;
    // Entries only move down, so a round overwrites nothing that a later one reads.
#pragma unroll 1
    for (int32_t round = 0; round < kept; round += kSelectThreads) {
      const int32_t j = round + threadIdx.x;
      const uint32_t value = j < kept ? At(shared.values, list.chooser_.Place(j)) : Source::kAbsent;
      const uint32_t index = j < kept ? list.Chosen(j) : 0;
      if (j < kept) least = min(least, Source::KeyOf(value));
      __syncthreads();
      At(shared.values, j) = value;
      At(shared.indices, j) = index;
    }
    least = __reduce_min_sync(kAllLanes, least);
    if (Lane() == 0) atomicMin(&shared.least_key, least);
    __syncthreads();
    return kept;
  }

  Shared& shared_;
  Chooser<Source> chooser_;
  // In entries, and the same in all threads. Absent values fill up the groups below `sealed_`.
  int32_t size_;
  int32_t sealed_;
};

}  // namespace attnprep::kernels::cuda

#endif  // ATTNPREP_KERNELS_OPS_SELECT_TOP_K_SHORTLIST_CUH_
