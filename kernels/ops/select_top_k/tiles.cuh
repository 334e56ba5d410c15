// The two ways in which a token's keys reach the selector. Unless it selects, there are no tiles.
#ifndef ATTNPREP_KERNELS_OPS_SELECT_TOP_K_TILES_CUH_
#define ATTNPREP_KERNELS_OPS_SELECT_TOP_K_TILES_CUH_

#include "kernels/ops/select_top_k/selector.cuh"

namespace attnprep::kernels::cuda {

// A token's scores in tiles. They begin at a multiple of 16 bytes, and so maybe before index 0.
template <bool kBf16>
class ScoreTiles {
 public:
  static constexpr int kEach = Selector::kEach;

  ATTNPREP_DEVICE ScoreTiles(const SelectTopK& p, int32_t t, const SelectTopK::Span& span)
      : scores_(p.ScoresOf(t, span).data),
        span_size_(span.size),
        size_(span.size > p.top_k ? span.size : 0),
        lead_(reinterpret_cast<uintptr_t>(scores_) % 16 / kBytes) {}

  ATTNPREP_DEVICE int32_t count() const {
    return size_ > 0 ? (lead_ + size_ + Selector::kTile - 1) / Selector::kTile : 0;
  }
  // The index of this thread's first score.
  ATTNPREP_DEVICE int32_t First(int32_t tile) const {
    return tile * Selector::kTile + static_cast<int32_t>(threadIdx.x) * kEach - lead_;
  }

  // Not for tile 0.
  ATTNPREP_DEVICE void PrefetchTile(int32_t tile) const {
    if (First(tile) < size_) Prefetch(At(First(tile)));
  }

  // Returns the number of NaNs. It reads no byte outside the row.
  ATTNPREP_DEVICE uint32_t Load(int32_t tile, uint32_t (&keys)[kEach], const Context&) const {
    const int32_t first = First(tile);
    if (first >= 0 && first + kEach <= size_) {
#pragma unroll
      for (int i = 0; i < kEach; i += 16 / kBytes) {
        const auto four = Read<uint4>(At(first + i));
        const uint32_t words[] = {four.x, four.y, four.z, four.w};
#pragma unroll
        for (int j = 0; j < 16 / kBytes; ++j) {
          const uint32_t word = words[j * kBytes / 4];
          keys[i + j] = !kBf16 ? word : j % 2 == 0 ? word << 16 : word & 0xFFFF0000;
        }
      }
#pragma unroll
      for (uint32_t& key : keys) key = SelectTopK::KeyOf(FromBits(key));
    } else {
      const auto within = [&](int i) { return (first + i >= 0) & (first + i < size_); };
      const Floats scores = {scores_, kBf16};
#pragma unroll
      for (int i = 0; i < kEach; ++i) keys[i] = within(i) ? Bits(scores[first + i]) : 0;
#pragma unroll
      for (int i = 0; i < kEach; ++i)
        keys[i] = within(i) ? SelectTopK::KeyOf(FromBits(keys[i])) : 0;
    }
    uint32_t nans = 0;
#pragma unroll
    for (const uint32_t key : keys) nans += key == SelectTopK::kNanKey;
    return nans;
  }

  // Column j of the result, given the shortlist.
  ATTNPREP_DEVICE int32_t Result(int32_t j, const int32_t* list, int32_t /*selected*/) const {
    return size_ > 0 ? list[j] : j < span_size_ ? j : kNone;
  }

 private:
  static constexpr int kBytes = kBf16 ? 2 : 4;

  ATTNPREP_DEVICE const std::byte* At(int32_t index) const {
    return scores_ + int64_t{index} * kBytes;
  }

  const std::byte* scores_;
  int32_t span_size_;
  int32_t size_;
  int32_t lead_;
};

// Any entries, one by one: blocks, or the scores of candidates.
class EntryTiles {
 public:
  static constexpr int kEach = Selector::kEach;

  ATTNPREP_DEVICE EntryTiles(const SelectTopK& p, int32_t t, const SelectTopK::Span& span)
      : p_(p), t_(t), span_(span), size_(p.Selects(span.size) ? p.Entries(span.size) : 0) {}

  ATTNPREP_DEVICE int32_t count() const { return (size_ + Selector::kTile - 1) / Selector::kTile; }
  ATTNPREP_DEVICE static int32_t First(int32_t tile) {
    return tile * Selector::kTile + static_cast<int32_t>(threadIdx.x) * kEach;
  }
  ATTNPREP_DEVICE void PrefetchTile(int32_t /*tile*/) const {}

  ATTNPREP_DEVICE uint32_t Load(int32_t tile, uint32_t (&keys)[kEach],
                                const Context& context) const {
    uint32_t nans = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int32_t entry = First(tile) + i;
      keys[i] = entry < size_ ? p_.KeyAt(t_, span_, entry, nans, context) : 0;
    }
    return nans;
  }

  // Column j of the result, given the shortlist and its size.
  ATTNPREP_DEVICE int32_t Result(int32_t j, const int32_t* list, int32_t selected) const {
    if (size_ == 0) return j < p_.Entries(span_.size) ? j : kNone;
    return j < selected ? p_.IndexOf(t_, list[j]) : kNone;
  }

 private:
  const SelectTopK& p_;
  int32_t t_;
  SelectTopK::Span span_;
  int32_t size_;
};

}  // namespace attnprep::kernels::cuda

#endif  // ATTNPREP_KERNELS_OPS_SELECT_TOP_K_TILES_CUH_
