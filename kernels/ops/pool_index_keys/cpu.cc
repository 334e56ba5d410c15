#include "kernels/ops/compress/cpu_pool.h"
#include "kernels/ops/pool_index_keys/op.h"

namespace attnprep::kernels::cpu {
namespace {

// Token t's normalized key, then its gate.
Row KeyAndGate(const PoolIndexKeys& p, int32_t t) {
  Row row = Row::Load(p.k.At(t), kIndexWidth);
  if (p.norm.weight.data) row.LayerNorm(p.norm);
  row.Round();
  row.Append(Row::Load(p.gate.At(t), kIndexWidth));
  return row;
}

}  // namespace

void Run(const PoolIndexKeys& p, const Context& context) {
  const Groups& groups = p.groups;
  for (int32_t t = 0; t < groups.tokens; ++t) {
    const Token token = groups.At(t);
    if (float* state = StateOf(groups, token, context)) {
      std::ranges::copy(KeyAndGate(p, t).values(), state);
      Stamp(groups, token, state);
    }
    if (!groups.Emits(token)) continue;
    Pool pool(kIndexWidth);
    for (int j = 0; j < groups.ratio; ++j) {
      const int back = groups.ratio - 1 - j;
      const bool fresh = groups.InStep(token, -back);
      const Row input = fresh ? KeyAndGate(p, t - back) : Row(0);
      const int32_t slot = groups.Saved(token, back, !fresh);
      pool.Check(groups, slot, token, back, context);
      const float* row = fresh ? input.values().data() : groups.StateAt(slot);
      if (row) pool.Add(row, row + kIndexWidth, p.ape + j * kIndexWidth);
    }
    const RowAddress to = p.pages.ForWrite(groups.slots[t], context);
    if (!to.values || !pool.whole()) continue;
    Row row = pool.Mean();
    row.StoreIndex(p.pages.encoding, to);
    if (!row.Finite()) context.Count(Fault::kNonFinite);
  }
}

}  // namespace attnprep::kernels::cpu
