// Chooses the best of some values in shared memory, exactly, with ties going to the earlier place.
//
// A histogram of the scores, over the range that a few of them span, finds the bin of the last one
// wanted. Only that bin's members need their keys: a few are ranked directly, and more go through
// further histograms of their own range. So scores that crowd together cost no more than others,
// and no bin has a size to overflow.
//
// All threads of the block call every method together.
#ifndef ATTNPREP_KERNELS_OPS_SELECT_TOP_K_CHOOSER_CUH_
#define ATTNPREP_KERNELS_OPS_SELECT_TOP_K_CHOOSER_CUH_

#include "kernels/ops/select_top_k/block_scan.cuh"
#include "kernels/ops/select_top_k/sources.cuh"

namespace attnprep::kernels::cuda {

template <typename Source>
class Chooser {
 public:
  static constexpr int kBinBits = 10, kBins = 1 << kBinBits;
  // A thread takes an odd number of neighbouring groups, so that its reads have no bank conflicts,
  // and a mask has a bit for each of their values.
  static constexpr int kMaxGroups = 7 * kSelectThreads;

  // The bin that holds the last value wanted.
  struct alignas(16) Found {
    uint32_t bin;
    uint32_t wanted;  // Of its members.
    uint32_t members;
  };

  struct Shared {
    union {
      Words bins[kBins / Words::kSize];       // The best first.
      uint16_t places[SelectTopK::kMaxTopK];  // Of the chosen values, in order.
    };
    Found found;
    uint2 few[kWarpLanes];  // Keys, each with its thread and bit.
    uint32_t few_count;
    uint2 ranges[BlockScan::kWarps];
    BlockScan::Shared sums;
  };

  ATTNPREP_DEVICE Chooser(Shared& shared, const Words* values)
      : shared_(shared), values_(values), scan_(shared.sums) {}

  // For the block's other sums too.
  ATTNPREP_DEVICE BlockScan& scan() { return scan_; }

  // A score that `wanted` of the values reach, and not many more, or NaN if the histogram
  // shows none. Like Choose, it has a barrier before its first read of them and after its last.
  ATTNPREP_DEVICE float Bound(int32_t groups, uint32_t wanted) {
    const Scale scale = CountScores(groups);
    const Found found = FindBin(wanted);
    return found.members - found.wanted <= wanted / 2 ? scale.Below(found.bin) : NAN;
  }

  // Returns how many it chose, which is fewer than `wanted` only if that is all.
  ATTNPREP_DEVICE int32_t Choose(int32_t groups, uint32_t wanted) {
    if (groups == 0) return 0;
    const Scale scale = CountScores(groups);
    Found found = FindBin(Min<uint32_t>(wanted, groups * Words::kSize));

    const uint32_t each = (groups + kSelectThreads - 1u) / kSelectThreads | 1;
    const int32_t first = threadIdx.x * each;
    Own own = {reinterpret_cast<const uint32_t*>(values_ + first)};
    const float code = Scale::CodeOfBin(found.bin);
#pragma unroll 1
    for (int32_t group = Min<int32_t>(first + each, groups) - 1; group >= first; --group) {
      const Words values = values_[group];
#pragma unroll
      for (int i = Words::kSize - 1; i >= 0; --i) {
        const float other = scale.CodeOf(Source::ScoreOf(values.v[i]));
        ShiftInLess(own.chosen, other, code);
        ShiftInLess(own.members, other, code + 1);
      }
    }
    own.members ^= own.chosen;
    while (found.members > kWarpLanes && Narrow(own, found)) {
    }
    if (found.members <= kWarpLanes) RankFew(own, found);
    const BlockScan::Sums sums = ChooseFirst(own, found.wanted);
    WritePlaces(own.chosen, first * Words::kSize, sums.before);
    return sums.total;
  }

  // Of the j-th value chosen.
  ATTNPREP_DEVICE uint32_t Place(int32_t j) const { return shared_.places[j]; }

 private:
  // Maps scores to bins in order, whatever its numbers are, and NaN to the last. A bin's code is a
  // float whose lowest bits are its number.
  struct Scale {
    static constexpr float kFirstCode = 1 << 23;

    float low, width;
    float gain, offset;

    ATTNPREP_DEVICE Scale(float low, float high) : low(low), width(1.5f * (high - low)) {
      asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(gain) : "f"(width));
      offset = -low * gain;
      if (!(gain > 0 && isfinite(offset))) gain = offset = 0;
    }
    ATTNPREP_DEVICE static float CodeOfBin(uint32_t bin) {
      return FromBits(Bits(kFirstCode) + bin);
    }
    ATTNPREP_DEVICE float CodeOf(float score) const {
      return fmaf(__saturatef(fmaf(score, gain, offset)), 1 - kBins, kFirstCode + (kBins - 1));
    }
    // Just below the scores of a bin. The last has no bound.
    ATTNPREP_DEVICE float Below(uint32_t bin) const {
      return bin < kBins - 1 ? fmaf((kBins - 2.f - bin) * (1.f / (kBins - 1)), width, low)
                             : -INFINITY;
    }
  };

  // A thread's values, and masks of them.
  struct Own {
    const uint32_t* values;
    uint32_t chosen = 0;
    uint32_t members = 0;  // Of the bin that was found.

    template <typename Visit>
    ATTNPREP_DEVICE void ForMembers(Visit visit) const {
#pragma unroll 1
      for (uint32_t left = members; left != 0;) {
        const uint32_t bit = PopHighest(left);
        visit(bit, Source::KeyOf(values[bit]));
      }
    }
  };

  ATTNPREP_DEVICE Words& OwnBins() const {
    static_assert(kBins == kSelectThreads * Words::kSize);
    return shared_.bins[threadIdx.x];
  }
  // Counts bin `bin - excess`. The difference goes into the base, so it costs no instruction.
  ATTNPREP_DEVICE void Count(uint32_t bin, uint32_t excess = 0) const {
    const uint32_t base = __cvta_generic_to_shared(shared_.bins) - excess * sizeof(uint32_t);
    asm volatile("red.shared.add.u32 [%0], 1;" : : "r"(bin * 4u + base) : "memory");
  }

  ATTNPREP_DEVICE Scale CountScores(int32_t groups) const {
    OwnBins() = {};
    if (threadIdx.x == 0) shared_.few_count = 0;
    __syncthreads();
    // Every warp looks at the same groups. The range is widened upwards, where the best are.
    const Words some = values_[(2 * Lane() + 1) * groups / (2u * kWarpLanes)];
    float low = INFINITY, high = -INFINITY;
#pragma unroll
    for (const uint32_t value : some.v) {
      const float score = Source::ScoreOf(value), finite = fmaf(score, 0, score);  // Or else NaN.
      low = fminf(low, finite);
      high = fmaxf(high, finite);
    }
    // Turns floats into integers of the same order, and back.
    const auto flip = [](int32_t bits) { return bits ^ (bits >> 31 & INT32_MAX); };
    const Scale scale(FromBits(flip(__reduce_min_sync(kAllLanes, flip(Bits(low))))),
                      FromBits(flip(__reduce_max_sync(kAllLanes, flip(Bits(high))))));
#pragma unroll 1
    for (int32_t group = threadIdx.x; group < groups; group += kSelectThreads) {
      const Words values = values_[group];
#pragma unroll
      for (const uint32_t value : values.v)
        Count(Bits(scale.CodeOf(Source::ScoreOf(value))), Bits(Scale::kFirstCode));
    }
    return scale;
  }

  // At least `wanted` values have been counted.
  ATTNPREP_DEVICE Found FindBin(uint32_t wanted) {
    __syncthreads();
    const Words counts = OwnBins();
    const uint32_t own = counts.v[0] + counts.v[1] + counts.v[2] + counts.v[3];
    // One less than the values wanted from a bin on. It wraps for the bins after the one to find.
    uint32_t left = wanted - 1 - scan_.OfThreads(own).before;
    if (left < own) {
      Found found = {};
#pragma unroll
      for (uint32_t i = 0; i < Words::kSize; ++i) {
        const uint32_t count = counts.v[i];
        if (left < count) found = {i, left, count};
        left -= count;
      }
      shared_.found = {threadIdx.x * Words::kSize + found.bin, found.wanted + 1, found.members};
    }
    __syncthreads();
    return shared_.found;
  }

  // Replaces the bin by one of its parts. Returns false if its members are all equal.
  ATTNPREP_DEVICE bool Narrow(Own& own, Found& found) {
    const auto over_warp = [](uint2 range) {
      return uint2{__reduce_min_sync(kAllLanes, range.x), __reduce_max_sync(kAllLanes, range.y)};
    };
    uint2 range = {UINT32_MAX, 0};
    own.ForMembers([&](uint32_t, uint32_t key) { range = {min(range.x, key), max(range.y, key)}; });
    range = over_warp(range);
    if (Lane() == 0) shared_.ranges[Warp()] = range;
    OwnBins() = {};
    __syncthreads();
    const auto [low, high] = over_warp(shared_.ranges[Lane() % BlockScan::kWarps]);
    if (high == 0) found.wanted = 0;
    if (low == high) return false;
    const int shift = max(32 - kBinBits - __clz(high - low), 0);
    const auto bin_of = [&, high = high](uint32_t key) { return (high - key) >> shift; };
    own.ForMembers([&](uint32_t, uint32_t key) { Count(bin_of(key)); });
    found = FindBin(found.wanted);
    own.ForMembers([&](uint32_t bit, uint32_t key) {
      own.chosen |= uint32_t{bin_of(key) < found.bin} << bit;
      own.members ^= uint32_t{bin_of(key) != found.bin} << bit;
    });
    return true;
  }

  // Settles a bin that has at most a member for each lane. Each warp ranks its own.
  ATTNPREP_DEVICE void RankFew(Own& own, Found& found) const {
    own.ForMembers([&](uint32_t bit, uint32_t key) {
      shared_.few[atomicAdd(&shared_.few_count, 1)] = {key, threadIdx.x * 32 + bit};
    });
    __syncthreads();
    const uint2 other = Lane() < found.members ? shared_.few[Lane()] : uint2{};
#pragma unroll 1
    for (uint32_t left =
             __ballot_sync(kAllLanes, other.x > 0 && other.y / 32 / kWarpLanes == Warp());
         left != 0;) {
      const auto [key, place] = shared_.few[PopHighest(left)];
      const bool better = (other.x > key) | ((other.x == key) & (other.y < place));
      if ((__popc(__ballot_sync(kAllLanes, better)) < found.wanted) & (place / 32 == threadIdx.x))
        own.chosen |= 1u << place % 32;
    }
    found.wanted = 0;
  }

  // Chooses the first `ties` members too. Returns the sums of all that is chosen.
  ATTNPREP_DEVICE BlockScan::Sums ChooseFirst(Own& own, uint32_t ties) {
    static_assert(kMaxGroups * Words::kSize < 1 << 16, "One sum holds both counts.");
    const BlockScan::Sums sums = scan_.OfThreads(__popc(own.chosen) | __popc(own.members) << 16);
    const uint32_t ties_before = Min(sums.before >> 16, ties);
#pragma unroll 1
    for (uint32_t left = ties - ties_before; left > 0 && own.members != 0; --left) {
      own.chosen |= own.members & -own.members;
      own.members &= own.members - 1;
    }
    return {(sums.before & 0xFFFF) + ties_before, (sums.total & 0xFFFF) + ties};
  }

  // Bit 0 of `chosen` stands for `place`.
  ATTNPREP_DEVICE void WritePlaces(uint32_t chosen, uint32_t place, uint32_t before) const {
    uint32_t at = __cvta_generic_to_shared(shared_.places + before);
    constexpr int kAtOnce = 7;  // Predicates that one instruction sets.
#pragma unroll 1
    for (; chosen != 0; chosen >>= kAtOnce, place += kAtOnce) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        asm volatile(
            "{ .reg .pred p; setp.ne.u32 p, %1, 0; @p st.shared.u16 [%0], %2; @p add.u32 %0, %0, "
            "2; }"
            : "+r"(at)
            : "r"(chosen & 1u << i), "r"(place + i)
            : "memory");
      }
    }
    __syncthreads();
  }

  Shared& shared_;
  const Words* values_;
  BlockScan scan_;
};

}  // namespace attnprep::kernels::cuda

#endif  // ATTNPREP_KERNELS_OPS_SELECT_TOP_K_CHOOSER_CUH_
