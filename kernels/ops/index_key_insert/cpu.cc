#include "kernels/cpu/row.h"
#include "kernels/ops/index_key_insert/op.h"

namespace attnprep::kernels::cpu {

void Run(const IndexKeyInsert& p, const Context& context) {
  for (int32_t t = 0; t < p.slots.size; ++t) {
    const RowAddress to = p.pages.ForWrite(p.slots[t], context);
    const int64_t position = p.GroupStart(p.positions.Or(t, 0));
    if (!to.values || !CheckPosition(p.rope, position, context)) continue;
    Row row = Row::Load(p.k.At(t), kIndexWidth);
    if (p.norm.weight.data) {
      if (p.norm.bias.data) {
        row.LayerNorm(p.norm);
      } else {
        row.RmsNorm(p.norm.eps, p.norm.weight);
      }
      if (!p.pages.encoding.round_once) row.Round();
    }
    row.Rotate(p.rope, position, p.rotation);
    row.StoreIndex(p.pages.encoding, to);
    CheckFinite(row.Finite(), context);
  }
}

}  // namespace attnprep::kernels::cpu
