// Exact selection by a block, in one read of a row of any length.
//
// The row passes through the block's registers a tile at a time. What beats the K-th best key so
// far goes on a shortlist in shared memory, and a radix select cuts that back to K when it is full.
// A thread holds neighbouring keys and a prefix sum gives their places, so the shortlist is always
// in order of index. Ties therefore go to the lower index, and nothing is sorted.
//
// All threads of the block call every method together.
#ifndef ATTNPREP_KERNELS_OPS_SELECT_TOP_K_SELECTOR_CUH_
#define ATTNPREP_KERNELS_OPS_SELECT_TOP_K_SELECTOR_CUH_

#include "kernels/cuda/warp.cuh"
#include "kernels/ops/select_top_k/op.h"

namespace attnprep::kernels::cuda {

inline constexpr int kSelectThreads = 512;

// Prefix sums over a block of kSelectThreads, with one barrier each.
class BlockScan {
 public:
  static constexpr int kWarps = kSelectThreads / kWarpLanes;
  // A warp can be at most one sum ahead of another, so two rows are enough.
  using Shared = uint32_t[2][kWarps];

  struct Sums {
    uint32_t before;  // Of the lower threads.
    uint32_t total;
  };

  ATTNPREP_DEVICE explicit BlockScan(Shared& shared) : shared_(shared) {}

  ATTNPREP_DEVICE Sums Of(uint32_t value) {
    uint32_t through = value;
#pragma unroll
    for (int step = 1; step < kWarpLanes; step *= 2) {
      const uint32_t lower = __shfl_up_sync(kAllLanes, through, step);
      through += Lane() >= step ? lower : 0;
    }
    uint32_t* warps = shared_[round_++ % 2];
    if (Lane() == kWarpLanes - 1) warps[Warp()] = through;
    __syncthreads();
    const uint32_t warp = Lane() < kWarps ? warps[Lane()] : 0;
    return {__reduce_add_sync(kAllLanes, Lane() < Warp() ? warp : 0) + through - value,
            __reduce_add_sync(kAllLanes, warp)};
  }

 private:
  Shared& shared_;
  uint32_t round_ = 0;
};

class Selector {
 public:
  static constexpr int kEach = 16;  // Keys of a tile in a thread. A key of 0 stands for none.
  static constexpr int kTile = kEach * kSelectThreads;
  static constexpr int kCapacity = 2 * SelectTopK::kMaxTopK;
  static constexpr int kDigitBits = 11, kBins = 1 << kDigitBits;
  // The most shortlists that Merge takes.
  static constexpr int kMaxParts = kTile / SelectTopK::kMaxTopK;

  struct Shortlist {
    alignas(16) uint32_t keys[kCapacity];
    alignas(16) int32_t indices[kCapacity];
    int32_t size;  // Set by Finish.
  };

  // The bin that holds the last key wanted.
  struct Found {
    uint32_t digit;
    uint32_t wanted;  // Of its keys.
    uint32_t count;
  };

  struct Shared {
    Shortlist list;
    // The highest digit first, and zeros between two uses. One more is never read.
    alignas(16) uint32_t bins[kBins + 1];
    BlockScan::Shared sums;
    Found found;
  };

  // A barrier must come between this and any method.
  ATTNPREP_DEVICE Selector(Shared& shared, BlockScan& scan, int32_t top_k)
      : shared_(shared), scan_(scan), top_k_(top_k) {
    OwnBins() = {};
  }

  // Takes the next tile. This thread's keys have the indices from `first` on.
  ATTNPREP_DEVICE void Offer(const uint32_t (&keys)[kEach], int32_t first) {
    Choice choice = Choose(keys, {floor_, 0});
    // A tile that may be the only one is cut at once, which spares it a Trim.
    if (choice.total > (size_ == 0 ? top_k_ : kCapacity - top_k_)) choice = ChooseBest(keys);
    if (size_ + choice.total > kCapacity) Trim();
    Append(keys, choice, [&](int i) { return first + i; });
  }

  // After the last tile: leaves the best K, or all if there were fewer. A barrier must come before
  // the shortlist is read.
  ATTNPREP_DEVICE void Finish() {
    if (size_ > top_k_) Trim();
    if (threadIdx.x == 0) shared_.list.size = size_;
  }

  // Of the shortlist.
  ATTNPREP_DEVICE int32_t size() const { return size_; }

  // Leaves the best K of `parts` finished shortlists. `list_of(0)` is
  // this block's own, and the others follow in order of index.
  template <typename ListOf>
  ATTNPREP_DEVICE void Merge(int parts, ListOf list_of) {
    constexpr int kPartThreads = kSelectThreads / kMaxParts;
    const int part = threadIdx.x / kPartThreads;
    __syncthreads();
    const Shortlist& list = list_of(part < parts ? part : 0);
    Reselect<kEach>(list, threadIdx.x % kPartThreads * kEach, part < parts ? list.size : 0);
  }

 private:
  // Stands for the keys above `key`, and the first `ties` of those equal to it.
  struct Threshold {
    uint32_t key;
    uint32_t ties;
  };

  struct Choice {
    uint32_t mask;   // Of this thread's keys.
    int32_t before;  // Those that the lower threads chose.
    int32_t total;
  };

  ATTNPREP_DEVICE uint4& OwnBins() const {
    static_assert(kBins == 4 * kSelectThreads);
    return reinterpret_cast<uint4*>(shared_.bins)[threadIdx.x];
  }

  template <int kKeys>
  ATTNPREP_DEVICE Choice Choose(const uint32_t (&keys)[kKeys], Threshold threshold) {
    uint32_t mask = 0, equal = 0;
#pragma unroll
    for (int i = 0; i < kKeys; ++i) mask |= keys[i] > threshold.key ? 1u << i : 0;
    if (threshold.ties > 0) {
#pragma unroll
      for (int i = 0; i < kKeys; ++i) equal |= keys[i] == threshold.key ? 1u << i : 0;
    }
    static_assert(kTile < 1 << 16, "One sum holds both counts.");
    const BlockScan::Sums sums = scan_.Of(__popc(mask) | __popc(equal) << 16);
    const uint32_t ties_before = Min(sums.before >> 16, threshold.ties);
    for (uint32_t left = threshold.ties - ties_before; left > 0 && equal != 0; --left) {
      mask |= equal & -equal;
      equal &= equal - 1;
    }
    return {mask, static_cast<int32_t>((sums.before & 0xFFFF) + ties_before),
            static_cast<int32_t>((sums.total & 0xFFFF) + threshold.ties)};
  }

  // The bin of the `wanted`-th highest key among those counted.
  ATTNPREP_DEVICE Found FindBin(uint32_t wanted) {
    __syncthreads();
    const uint4 own = OwnBins();
    OwnBins() = {};
    const uint32_t counts[] = {own.x, own.y, own.z, own.w};
    uint32_t before = scan_.Of(own.x + own.y + own.z + own.w).before;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (before < wanted && wanted <= before + counts[i]) {
        shared_.found = {kBins - 1 - (4 * threadIdx.x + i), wanted - before, counts[i]};
      }
      before += counts[i];
    }
    __syncthreads();
    return shared_.found;
  }

  // The threshold of the best K of the block's keys, of which more than K are not 0.
  template <int kKeys>
  ATTNPREP_DEVICE Threshold FindThreshold(const uint32_t (&keys)[kKeys]) {
    uint32_t prefix = 0, known = 0, wanted = top_k_;
#pragma unroll 1
    for (int pass = 1; pass <= 3; ++pass) {
      // The last digit takes a bit of the one before again, which is the same in all its keys.
      const int shift = pass < 3 ? 32 - pass * kDigitBits : 0;
#pragma unroll
      for (int i = 0; i < kKeys; ++i) {
        // A branch around each of these would cost more than counting the others apart.
        const uint32_t bin = ~keys[i] >> shift & (kBins - 1);
        atomicAdd(&shared_.bins[(keys[i] & known) == prefix ? bin : kBins], 1u);
      }
      const Found found = FindBin(wanted);
      prefix |= found.digit << shift;
      known = ~0u << shift;
      wanted = found.wanted;
      // The whole bin is taken. Some key is not, and so lies below the prefix.
      if (wanted == found.count) return {prefix - 1, 0};
    }
    return {prefix, wanted};
  }

  template <int kKeys>
  ATTNPREP_DEVICE Choice ChooseBest(const uint32_t (&keys)[kKeys]) {
    const Threshold threshold = FindThreshold(keys);
    floor_ = threshold.key > floor_ ? threshold.key : floor_;
    return Choose(keys, threshold);
  }

  template <int kKeys, typename IndexOf>
  ATTNPREP_DEVICE void Append(const uint32_t (&keys)[kKeys], const Choice& choice,
                              IndexOf index_of) {
    int32_t at = size_ + choice.before;
    size_ += choice.total;
    if (choice.mask == 0) return;
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
      if ((choice.mask >> i & 1) == 0) continue;
      shared_.list.keys[at] = keys[i];
      shared_.list.indices[at++] = index_of(i);
    }
  }

  // Makes the shortlist the best K of what the threads read: each the entries of its `list` from
  // `first` on that are below `size`. The choice has a barrier, so a list may be this block's own.
  template <int kKeys>
  ATTNPREP_DEVICE void Reselect(const Shortlist& list, int32_t first, int32_t size) {
    uint32_t keys[kKeys] = {}, indices[kKeys] = {};
    const auto read = [&](const void* from, int i, uint32_t* to) {
      const uint4 four = static_cast<const uint4*>(from)[(first + i) / 4];
      const uint32_t words[] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int j = 0; j < 4; ++j) to[i + j] = first + i + j < size ? words[j] : 0;
    };
#pragma unroll
    for (int i = 0; i < kKeys; i += 4) {
      read(list.keys, i, keys);
      read(list.indices, i, indices);
    }
    Choice choice = Choose(keys, {0, 0});
    if (choice.total > top_k_) choice = ChooseBest(keys);
    size_ = 0;
    Append(keys, choice, [&](int i) { return indices[i]; });
  }

  ATTNPREP_DEVICE void Trim() {
    constexpr int kKeys = kCapacity / kSelectThreads;
    __syncthreads();
    Reselect<kKeys>(shared_.list, threadIdx.x * kKeys, size_);
  }

  Shared& shared_;
  BlockScan& scan_;
  const int32_t top_k_;
  // These are the same in all threads.
  int32_t size_ = 0;
  uint32_t floor_ = 0;  // K keys so far are at least this, so a later one must be above it.
};

}  // namespace attnprep::kernels::cuda

#endif  // ATTNPREP_KERNELS_OPS_SELECT_TOP_K_SELECTOR_CUH_
