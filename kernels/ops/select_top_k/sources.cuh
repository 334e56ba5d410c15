// The two ways in which a token's entries reach the shortlist.
//
// They are loaded as values, in groups of four. Group g begins at index First(g), which may be
// before 0. Unless the token selects, it has no groups. A value has a key, which ranks it exactly,
// and a score, which never ranks two values the wrong way round.
#ifndef ATTNPREP_KERNELS_OPS_SELECT_TOP_K_SOURCES_CUH_
#define ATTNPREP_KERNELS_OPS_SELECT_TOP_K_SOURCES_CUH_

#include "kernels/cuda/warp.cuh"
#include "kernels/ops/select_top_k/op.h"

namespace attnprep::kernels::cuda {

// Neighbouring values, indices or counts, which move in one access.
struct alignas(16) Words {
  static constexpr int kSize = 4;
  uint32_t v[kSize];
};

// Clears the highest bit that is set, and returns its number.
ATTNPREP_DEVICE uint32_t PopHighest(uint32_t& bits) {
  const uint32_t bit = 31 - __clz(bits);
  bits ^= 1u << bit;
  return bit;
}

// Appends to `bits` whether a < b, as the sign of their difference: that takes less than half as
// long as a comparison and a select. `b` is not +0, unless `a` cannot be -0.
ATTNPREP_DEVICE void ShiftInLess(uint32_t& bits, float a, float b) {
  bits = __funnelshift_l(Bits(a - b), bits, 1);
}

// A token's scores. Values are their bits as fp32. Groups are aligned in memory and are loaded
// whole, so the first and the last may hold values that are not the row's.
template <bool kBf16>
class ScoreSource {
 public:
  // Loading an entry costs so little that it pays to load some twice, or in vain.
  static constexpr bool kCheap = true;
  static constexpr int kLineGroups = kBf16 ? 16 : 8;  // Of the cache.
  static constexpr uint32_t kAbsent = ~0u;            // A NaN that Mend leaves to no entry.

  ATTNPREP_DEVICE ScoreSource(const SelectTopK& p, int32_t t, const SelectTopK::Span& span) {
    const auto address = reinterpret_cast<uintptr_t>(p.ScoresOf(t, span).data);
    data_ = reinterpret_cast<const Packed*>(address & -sizeof(Packed));
    lead_ = address % sizeof(Packed) / (sizeof(Packed) / Words::kSize);
    Resize(span.size, p.top_k);
  }
  ATTNPREP_DEVICE void Resize(uint32_t size, uint32_t top_k) {
    size_ = size;
    groups_ = size > top_k ? (lead_ + size + Words::kSize - 1) / Words::kSize : 0;
  }

  ATTNPREP_DEVICE int32_t groups() const { return groups_; }
  ATTNPREP_DEVICE int32_t First(int32_t group) const { return group * Words::kSize - lead_; }

  ATTNPREP_DEVICE static float ScoreOf(uint32_t value) { return FromBits(value); }
  ATTNPREP_DEVICE static uint32_t KeyOf(uint32_t value) {
    return value == kAbsent ? 0 : SelectTopK::KeyOf(FromBits(value));
  }

  ATTNPREP_DEVICE Words Load(uint32_t group, SelectTopK::Faults&) const {
    const auto packed = Read<Packed>(data_ + group);
    if constexpr (kBf16) {
      return {{packed.x << 16, packed.x & 0xFFFF0000, packed.y << 16, packed.y & 0xFFFF0000}};
    } else {
      return {{packed.x, packed.y, packed.z, packed.w}};
    }
  }

  // Whether the values may need Mend. `indices` ascend, but for negative ones at either end.
  ATTNPREP_DEVICE bool Suspect(const Words& values, const Words& indices) const {
    const float sum = (FromBits(values.v[0]) + FromBits(values.v[1])) +
                      (FromBits(values.v[2]) + FromBits(values.v[3]));
    return isnan(sum) | (max(indices.v[0], indices.v[3]) >= size_);
  }

  // Makes absent what is outside the row, and NaNs too unless they are wanted.
  ATTNPREP_DEVICE Words Mend(Words values, Words indices, bool wants_nans,
                             SelectTopK::Faults& faults) const {
#pragma unroll
    for (int i = 0; i < Words::kSize; ++i) {
      if (isnan(FromBits(values.v[i]))) {
        faults.nans += indices.v[i] < size_;
        values.v[i] = kAbsent >> wants_nans;
      }
      if (indices.v[i] >= size_) values.v[i] = kAbsent;
    }
    return values;
  }

  // Brings groups into L2. One thread calls it.
  ATTNPREP_DEVICE void PrefetchGroups(int32_t begin, int32_t end) const {
    constexpr uintptr_t kWhole = ~uintptr_t{15};
    if (begin >= end) return;
    const uintptr_t from = reinterpret_cast<uintptr_t>(data_ + begin) & kWhole;
    const uint32_t bytes = (end - begin) * sizeof(Packed) & kWhole;
    if (bytes > 0) PrefetchBulk(reinterpret_cast<const void*>(from), bytes);
  }

  ATTNPREP_DEVICE void PrefetchLine(uint32_t group) const { Prefetch(data_ + group); }

  // The entries of a token that does not select.
  ATTNPREP_DEVICE int32_t size() const { return size_; }
  ATTNPREP_DEVICE static int32_t IndexOf(int32_t entry) { return entry; }

 private:
  using Packed = std::conditional_t<kBf16, uint2, uint4>;

  const Packed* data_;
  uint32_t size_;
  int32_t lead_;
  int32_t groups_;
};

// Any entries, one by one: blocks, or the scores of candidates. Values are their keys.
class EntrySource {
 public:
  static constexpr bool kCheap = false;
  static constexpr uint32_t kAbsent = 0;

  ATTNPREP_DEVICE EntrySource(const SelectTopK& p, int32_t t, const SelectTopK::Span& span)
      : p_(p), t_(t), span_(span), size_(p.Entries(span.size)) {}

  ATTNPREP_DEVICE int32_t groups() const {
    return p_.Selects(span_.size) ? (size_ + Words::kSize - 1) / Words::kSize : 0;
  }
  ATTNPREP_DEVICE static int32_t First(int32_t group) { return group * Words::kSize; }

  ATTNPREP_DEVICE static float ScoreOf(uint32_t value) { return SelectTopK::ScoreOf(value); }
  ATTNPREP_DEVICE static uint32_t KeyOf(uint32_t value) { return value; }

  ATTNPREP_DEVICE Words Load(int32_t group, SelectTopK::Faults& faults) const {
    Words keys;
    p_.KeysAt(t_, span_, First(group), keys.v, faults);
    return keys;
  }
  ATTNPREP_DEVICE static bool Suspect(const Words&, const Words&) { return false; }
  ATTNPREP_DEVICE static Words Mend(Words values, Words, bool, SelectTopK::Faults&) {
    return values;
  }

  ATTNPREP_DEVICE int32_t size() const { return size_; }
  ATTNPREP_DEVICE int32_t IndexOf(int32_t entry) const { return p_.IndexOf(t_, entry); }

 private:
  const SelectTopK& p_;
  int32_t t_;
  SelectTopK::Span span_;
  int32_t size_;
};

}  // namespace attnprep::kernels::cuda

#endif  // ATTNPREP_KERNELS_OPS_SELECT_TOP_K_SOURCES_CUH_
