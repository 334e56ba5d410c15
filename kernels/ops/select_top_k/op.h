// Token t chooses among n scores of its row. Ordered by falling score and then by rising index,
//
//   out[t] = the first min(n, K) indices, sorted, and then -1
//
// -0 equals +0, and NaN comes after -inf. So the result is one and the same on every device.
//
// What is chosen among are entries. An entry is a score; or a block of scores, which counts as its
// best; or with candidates a score within one of those blocks.
#ifndef ATTNPREP_KERNELS_OPS_SELECT_TOP_K_OP_H_
#define ATTNPREP_KERNELS_OPS_SELECT_TOP_K_OP_H_

#include "kernels/ops/index_map/op.h"

namespace attnprep::kernels {

struct SelectTopK {
  static constexpr int32_t kMaxTopK = 2048;
  static constexpr int kMaxMaps = 2;  // Pools to tokens, and those to slots.
  static constexpr uint32_t kNanKey = 1;

  // What reading entries has met. They may be read again, so the reader says when they count.
  struct Faults {
    uint32_t nans = 0;
    uint32_t candidates = 0;  // Past the span.

    ATTNPREP_HD void operator+=(const Faults& more) {
      nans += more.nans;
      candidates += more.candidates;
    }
    ATTNPREP_HD void Count(const Context& context) const {
      context.CountIf(nans > 0, Fault::kNonFinite, nans);
      context.CountIf(candidates > 0, Fault::kIndex, candidates);
    }
  };

  // The scores that a token chooses among.
  struct Span {
    int32_t first = 0;  // The column of index 0.
    int32_t size = 0;
    int32_t status = kNone;  // Or a fault to count for the row.
  };

  int32_t tokens;
  int32_t width;
  int32_t top_k;
  bool bf16;
  Rows scores;
  Int32s lengths;    // If absent, the rows that the token's position sees.
  Int64s positions;  // May be absent with `lengths`.
  Divisor ratio;
  Int32s starts;  // May be absent.
  Liveness live;
  Rows out;
  Divisor block;
  Rows candidates;  // May be absent.
  int32_t candidate_count;
  bool compact_scores;  // They are the candidates' alone, so `width` does not limit a span.
  // The index maps that follow, each of the result before it. They work row by row, so they share
  // the selection's launch.
  int map_count;
  IndexMap maps[kMaxMaps];

  // Keys are ordered as their scores are, and none is 0.
  ATTNPREP_HD static uint32_t KeyOf(float score) {
    const uint32_t bits = Bits(score);
    const uint32_t key = bits >> 31 ? -bits : bits + 0x80000000;
    return score != score ? kNanKey : key;
  }
  // Keys beyond the infinities' give those.
  ATTNPREP_HD static float ScoreOf(uint32_t key) {
    constexpr uint32_t kLeast = 0x00800000, kMost = -kLeast;
    key = key < kLeast ? kLeast : Min(key, kMost);
    return FromBits(key >> 31 ? key - 0x80000000 : -key);
  }

  ATTNPREP_HD Span SpanOf(int32_t t, const Context& context) const {
    const int64_t position = positions.Or(t, 0);
    const int32_t first = starts.Or(t, 0);
    const int32_t wanted = lengths.Or(t, ratio.Quotient(static_cast<uint32_t>(position) + 1));
    if (!live(t) | context.Aborted()) return {};
    if (!IsPosition(position)) return {.status = Failed(Fault::kPosition)};
    if (wanted <= 0) return {};
    if (first < 0 || first > width) return {.status = Failed(Fault::kLength)};
    const int32_t room = compact_scores ? 1 << 30 : width - first;
    return {first, Min(wanted, room), wanted > room ? Failed(Fault::kLength) : kNone};
  }

  ATTNPREP_HD Floats ScoresOf(int32_t t, const Span& span) const {
    return {scores.At(t) + int64_t{span.first} * (bf16 ? 2 : 4), bf16};
  }

  bool plain() const { return block.value() == 1 && !candidates.data; }

  // The entries of a span of `size` scores. Up to K of them are all taken, and are not read.
  ATTNPREP_HD int32_t Entries(int32_t size) const {
    const int32_t blocks = block.Quotient(size + block.value() - 1);
    if (!candidates.data) return blocks;
    return size <= top_k ? size : Min(blocks, candidate_count) * block.value();
  }
  ATTNPREP_HD bool Selects(int32_t size) const {
    return (candidates.data ? size : Entries(size)) > top_k;
  }

  // What is written for an entry that was selected.
  ATTNPREP_HD int32_t IndexOf(int32_t t, int32_t entry) const {
    if (!candidates.data) return entry;
    const uint32_t number = candidates.At<int32_t>(t)[block.Quotient(entry)];
    return number * block.value() + block.Remainder(entry);
  }

  // The keys of the entries from `first` on, with 0 for one that has no score. They are selects and
  // not branches, so that the GPU loads for all at once.
  template <int kEntries>
  ATTNPREP_HD void KeysAt(int32_t t, const Span& span, int32_t first, uint32_t (&keys)[kEntries],
                          Faults& faults) const {
    const int32_t each = block.value(), size = Entries(span.size);
    const Floats row = ScoresOf(t, span);
    const auto read = [&](bool wanted, int32_t column) {
      const uint32_t key = KeyOf(row[wanted ? column : 0]);
      faults.nans += wanted & (key == kNanKey);
      return wanted ? key : 0;
    };
    if (candidates.data) {
      for (int i = 0; i < kEntries; ++i) {
        const int32_t entry = Min(first + i, size - 1), place = block.Remainder(entry);
        const int64_t start = int64_t{candidates.At<int32_t>(t)[block.Quotient(entry)]} * each;
        const bool exists = first + i < size;
        faults.candidates += exists & (start >= span.size) & (place == 0);
        keys[i] = read(exists & (start >= 0) & (start + place < span.size),
                       compact_scores ? entry : start + place);
      }
      return;
    }
    for (int i = 0; i < kEntries; ++i) keys[i] = each > 1 && first + i == size - 1 ? UINT32_MAX : 0;
#ifdef __CUDA_ARCH__
#pragma unroll 4
#endif
    for (int32_t place = 0; place < each; ++place) {
      for (int i = 0; i < kEntries; ++i) {
        const uint32_t key = read(first + i < size - (each > 1), (first + i) * each + place);
        keys[i] = key > keys[i] ? key : keys[i];
      }
    }
  }

  // Whether the list of `map` is the last result here, row for row.
  bool Feeds(const IndexMap& map) const {
    if (map_count == kMaxMaps) return false;
    const Rows& last = map_count > 0 ? maps[map_count - 1].out : out;
    return map.indices.data == last.data && map.indices.strides[0] == last.strides[0] &&
           map.tokens == tokens &&
           map.top_k == (map_count > 0 ? maps[map_count - 1].columns : top_k);
  }
};

namespace cpu {
void Run(const SelectTopK& p, const Context& context);
}
namespace cuda {
int Launch(const SelectTopK& p, const LaunchTarget& to);
}

}  // namespace attnprep::kernels

#endif  // ATTNPREP_KERNELS_OPS_SELECT_TOP_K_OP_H_
