#include "kernels/cpu/row.h"
#include "kernels/ops/rotate_query/op.h"

namespace attnprep::kernels::cpu {

void Run(const RotateQuery& p, const Context& context) {
  for (int32_t t = 0; t < p.tokens; ++t) {
    const int64_t position = p.positions[t];
    const bool covered = CheckPosition(p.rope, position, context, p.live(t));
    for (int32_t h = 0; h < p.heads; ++h) {
      const Row row = RotaryPart(covered ? p.q.At(t, h) : nullptr, p.rope, position, false);
      CheckFinite(row.Finite(), context, p.live(t));
      row.Store(p.q_out.At(t, h));
    }
  }
}

}  // namespace attnprep::kernels::cpu
