// A block is a request's neighbouring tokens in the batch, at positions L to L + m - 1. They all
// see the same rows: the `window` tokens before the block, and the whole block.
//
//   out[t, j] = slot of position max(L - window, 0) + j, up to L + m - 1, and then -1
#ifndef ATTNPREP_KERNELS_OPS_BLOCK_WINDOW_OP_H_
#define ATTNPREP_KERNELS_OPS_BLOCK_WINDOW_OP_H_

#include "kernels/formats/pages.h"

namespace attnprep::kernels {

struct BlockWindow {
  int32_t tokens;
  int32_t window;
  int32_t max_block;
  Divisor columns;  // At least window + max_block.
  Int64s positions;
  Int32s requests;
  Liveness live;
  BlockTable table;
  Rows out;
  Vector<int32_t> lengths;

  ATTNPREP_HD int32_t items() const { return tokens * columns.value(); }

  // An item is one entry of `out`. A row's first also speaks for the row.
  ATTNPREP_HD void Run(int32_t item, const Context& context) const {
    const int32_t t = columns.Quotient(item), j = columns.Remainder(item);
    const Span span = live(t) && !context.Aborted() ? SpanOf(t) : Span{};
    const int32_t slot = j < span.count ? table.Find(requests[t], span.first + j) : kNone;
    out.At<int32_t>(t)[j] = slot < 0 ? kNone : slot;
    if (j == 0) lengths[t] = span.count;
    CountIfFailed(slot, context);
    CountIfFailed(span.status, context, j == 0);
  }

 private:
  struct Span {
    int32_t first = 0;
    int32_t count = 0;
    int32_t status = kNone;  // Or why it is empty.
  };

  ATTNPREP_HD Span SpanOf(int32_t t) const {
    const int32_t before = Neighbours(t, -1), size = before + 1 + Neighbours(t, 1);
    if (size > max_block) return {.status = Failed(Fault::kLength)};
    if (!table.Has(requests[t])) return {.status = Failed(Fault::kRequest)};
    const int64_t start = positions[t - before];
    bool consecutive = IsPosition(start) && IsPosition(start + size - 1);
    for (int32_t i = 1; consecutive && i < size; ++i) {
      consecutive = positions[t - before + i] == start + i;
    }
    if (!consecutive) return {.status = Failed(Fault::kPosition)};
    const int32_t earlier = Min<int64_t>(start, window);
    return {static_cast<int32_t>(start) - earlier, earlier + size};
  }

  // How many tokens of its request adjoin token `t` on one side. It stops at max_block.
  ATTNPREP_HD int32_t Neighbours(int32_t t, int32_t side) const {
    int32_t n = 0;
    for (int32_t u = t + side; n < max_block && u >= 0 && u < tokens; u += side, ++n) {
      if (requests[u] != requests[t] || !live(u)) break;
    }
    return n;
  }
};

namespace cpu {
void Run(const BlockWindow& p, const Context& context);
}
namespace cuda {
int Launch(const BlockWindow& p, const LaunchTarget& to);
}

}  // namespace attnprep::kernels

#endif  // ATTNPREP_KERNELS_OPS_BLOCK_WINDOW_OP_H_
