#include "kernels/cpu/row.h"
#include "kernels/ops/index_query/op.h"

namespace attnprep::kernels::cpu {

void Run(const IndexQuery& p, const Context& context) {
  for (int32_t t = 0; t < p.tokens; ++t) {
    const int64_t position = p.positions.Or(t, 0);
    const bool covered = CheckPosition(p.rope, position, context, p.live(t));
    for (int32_t h = 0; h < p.heads; ++h) {
      Row row(kIndexWidth);
      float weight = 0;
      if (covered) {
        row = Row::Load(p.q.At(t, h), kIndexWidth);
        row.Rotate(p.rope, position, p.rotation);
        weight = p.Weights(t)[h];
      }
      p.weights_out.At<float>(t)[h] =
          p.Scaled(weight, row.StoreIndex(p.encoding, p.Destination(t, h)));
      CheckFinite(row.Finite() && IsFinite(weight), context, p.live(t));
    }
  }
}

}  // namespace attnprep::kernels::cpu
