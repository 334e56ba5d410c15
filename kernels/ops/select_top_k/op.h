// Token t chooses among n scores of its row. Ordered by falling score and then by rising index,
//
//   out[t] = the first min(n, K) indices, sorted, and then -1
//
// -0 equals +0, and NaN comes after -inf. So the result is one and the same on every device.
#ifndef ATTNPREP_KERNELS_OPS_SELECT_TOP_K_OP_H_
#define ATTNPREP_KERNELS_OPS_SELECT_TOP_K_OP_H_

#include "kernels/ops/index_map/op.h"

namespace attnprep::kernels {

struct SelectTopK {
  static constexpr int32_t kMaxTopK = 2048;
  static constexpr int kMaxMaps = 2;  // Pools to tokens, and those to slots.
  static constexpr uint32_t kNanKey = 1;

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
  // The index maps that follow, each of the result before it. They work row by row, so they share
  // the selection's launch.
  int map_count;
  IndexMap maps[kMaxMaps];

  // Keys are ordered as their scores are, and none is 0.
  ATTNPREP_HD static uint32_t KeyOf(float score) {
    const uint32_t bits = score == 0 ? 0 : Bits(score);
    const uint32_t flips = static_cast<int32_t>(bits) >> 31 | 0x80000000;
    return score != score ? kNanKey : bits ^ flips;
  }

  ATTNPREP_HD Span SpanOf(int32_t t, const Context& context) const {
    const int64_t position = positions.Or(t, 0);
    const int32_t first = starts.Or(t, 0);
    const int32_t wanted = lengths.Or(t, ratio.Quotient(static_cast<uint32_t>(position) + 1));
    if (!live(t) | context.Aborted()) return {};
    if (!IsPosition(position)) return {.status = Failed(Fault::kPosition)};
    if (wanted <= 0) return {};
    if (first < 0 || first > width) return {.status = Failed(Fault::kLength)};
    const int32_t room = width - first;
    return {first, Min(wanted, room), wanted > room ? Failed(Fault::kLength) : kNone};
  }

  ATTNPREP_HD Floats ScoresOf(int32_t t, const Span& span) const {
    return {scores.At(t) + int64_t{span.first} * (bf16 ? 2 : 4), bf16};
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
