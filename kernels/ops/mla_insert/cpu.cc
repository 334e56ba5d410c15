#include "kernels/cpu/row.h"
#include "kernels/ops/mla_insert/op.h"

namespace attnprep::kernels::cpu {

void Run(const MlaInsert& p, const Context& context) {
  const bool round_once = p.pages.encoding.round_once;
  for (int32_t t = 0; t < p.tokens; ++t) {
    const RowAddress to = p.pages.ForWrite(p.slots.Or(t, -1), context);
    const int64_t position = p.positions.Or(t, 0);
    const bool stores = to.values && CheckPosition(p.rope, position, context);
    Row row = Row::Load(p.latent.At(t), kKvWidth);
    if (p.norm.weight.data) {
      row.RmsNorm(p.norm.eps, p.norm.weight);
      if (!round_once) row.Round();
    }
    const bool turns = p.k_rope.data && p.rope.Covers(position);
    const Row rotary = RotaryPart(turns ? p.k_rope.At(t) : nullptr, p.rope, position, round_once);
    if (p.latent_out.data) row.Store(p.latent_out.At(t));
    if (p.k_rope_out.data) rotary.Store(p.k_rope_out.At(t));
    if (!stores) continue;
    if (p.pages.width > kKvWidth) row.Append(rotary);
    CheckFinite(row.Finite(), context);
    row.Divide(p.kv_scale);
    row.StoreKv(p.pages.encoding, to);
  }
}

}  // namespace attnprep::kernels::cpu
