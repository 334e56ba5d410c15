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
  int32_t columns;  // At least window + max_block.
  Int64s positions;
  Int32s requests;
  Liveness live;
  BlockTable table;
  Rows out;
  Vector<int32_t> lengths;

  // What a token knows of its block. Each side is looked at for at most max_block tokens.
  struct Block {
    bool live;
    int32_t request;
    int64_t position;  // The token's.
    int32_t before = 0;
    int32_t after = 0;
    bool consecutive = true;
  };
  ATTNPREP_HD Block BlockAt(int32_t t, const Context& context) const {
    return {bool(live(t) & !context.Aborted()), requests[t], positions[t]};
  }

  // The token `distance` places from `t`.
  struct Neighbour {
    bool may_belong;
    bool in_step;  // Its position is as far away as it is.
  };
  ATTNPREP_HD Neighbour NeighbourOf(int32_t t, const Block& block, int32_t distance) const {
    const bool inside = static_cast<uint32_t>(t + distance) < static_cast<uint32_t>(tokens);
    const int32_t u = inside ? t + distance : t;
    return {bool(inside & (requests[u] == block.request) & live(u) & (distance >= -max_block) &
                 (distance <= max_block)),
            static_cast<uint64_t>(positions[u]) - static_cast<uint64_t>(block.position) ==
                static_cast<uint64_t>(distance)};
  }

  // Writes the columns `j`, `j + step` and so on of a row. Column 0 also speaks for the row.
  ATTNPREP_HD void WriteRow(int32_t t, const Block& block, int32_t j, int32_t step,
                            const Context& context) const {
    const int32_t size = block.before + 1 + block.after;
    const int64_t start = static_cast<int32_t>(block.position) - int64_t{block.before};
    const bool placed = block.consecutive & IsPosition(block.position) & IsPosition(start) &
                        IsPosition(start + size - 1);
    const int32_t status = size > max_block            ? Failed(Fault::kLength)
                           : !table.Has(block.request) ? Failed(Fault::kRequest)
                           : !placed                   ? Failed(Fault::kPosition)
                                                       : kNone;
    const int32_t earlier = Min<int64_t>(start, window);
    const int32_t count = block.live & (status == kNone) ? earlier + size : 0;
    if (j == 0) lengths[t] = count;
    CountIfFailed(status, context, block.live & (j == 0));
    for (; j < columns; j += step) {
      const int32_t slot = table.Find(block.request, start - earlier + j, j < count);
      out.At<int32_t>(t)[j] = slot < 0 ? kNone : slot;
      CountIfFailed(slot, context);
    }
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
