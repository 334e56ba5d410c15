#include "kernels/ops/block_window/op.h"

namespace attnprep::kernels::cpu {

void Run(const BlockWindow& p, const Context& context) {
  for (int32_t t = 0; t < p.tokens; ++t) {
    BlockWindow::Block block = p.BlockAt(t, context);
    const auto count = [&](int32_t side) {
      for (int32_t n = 0;; ++n) {
        const BlockWindow::Neighbour next = p.NeighbourOf(t, block, side * (n + 1));
        if (!next.may_belong) return n;
        block.consecutive &= next.in_step;
      }
    };
    block.before = count(-1);
    block.after = count(1);
    p.WriteRow(t, block, 0, 1, context);
  }
}

}  // namespace attnprep::kernels::cpu
