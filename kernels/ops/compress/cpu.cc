#include <cstring>

#include "kernels/ops/compress/cpu_pool.h"
#include "kernels/ops/compress/op.h"

namespace attnprep::kernels::cpu {
namespace {

// Pools the group that `token` ends, and with overlap the one before.
Pool PoolRows(const Compress& p, const Token& token, const Context& context) {
  const int width = p.pages.width, halves = p.groups.overlap ? 2 : 1;
  Pool pool(width);
  for (int j = 0; j < p.members(); ++j) {
    const int back = p.members() - 1 - j;
    const auto [row, slot] = p.MemberOf(token, back);
    pool.Check(p.groups, slot, token, back, context);
    if (!row) continue;
    const float* values = row + j / p.groups.ratio * width;
    pool.Add(values, values + halves * width, p.ape + (p.groups.overlap ? p.ApeRow(j) : j) * width);
  }
  return pool;
}

// Pools the token's group up to the token: the saved start of it, then this step's members.
Pool PoolOnline(const Compress& p, const Token& token, const Context& context) {
  const int place = p.groups.PlaceInGroup(token);
  int fresh = 1;
  while (fresh <= place && p.groups.InStep(token, -fresh)) ++fresh;
  Pool pool(kKvWidth);
  const int32_t slot = p.groups.Saved(token, fresh, fresh <= place);
  pool.Check(p.groups, slot, token, fresh, context);
  if (const float* state = p.groups.StateAt(slot)) pool.Load(state);
  for (int back = fresh - 1; back >= 0; --back) {
    const float* row = p.kv_score.At<float>(token.t - back);
    pool.Add(row, row + kKvWidth, p.ape + (place - back) * kKvWidth);
  }
  return pool;
}

void Emit(const Compress& p, const Token& token, const Pool& pool, const Context& context) {
  const RowAddress to = p.pages.ForWrite(p.groups.slots[token.t], context);
  const int64_t position = token.position - (p.groups.ratio - 1);
  if (!to.values) return;
  if (!p.rope.Covers(position)) return context.Count(Fault::kPosition);
  if (!pool.whole()) return;
  Row row = pool.Mean();
  if (!row.RmsNorm(p.norm.eps, p.norm.weight) || !row.Finite()) context.Count(Fault::kNonFinite);
  row.Rotate(p.rope, position);
  if (p.pages.width == kIndexWidth) {
    row.StoreIndex(p.pages.encoding, to);
    return;
  }
  row.Round();
  row.Multiply(p.kv_gain);
  row.StoreKv(p.pages.encoding, to);
}

}  // namespace

void Run(const Compress& p, const Context& context) {
  const Groups& groups = p.groups;
  for (int32_t t = 0; t < groups.tokens; ++t) {
    const Token token = groups.At(t);
    float* state = StateOf(groups, token, context);
    if (groups.online()) {
      if (!groups.Emits(token) && !groups.Saves(token)) continue;
      const Pool pool = PoolOnline(p, token, context);
      if (groups.Emits(token)) Emit(p, token, pool, context);
      if (!state) continue;
      pool.Save(state);
      Stamp(groups, token, state, pool.whole());
    } else {
      if (groups.Emits(token)) Emit(p, token, PoolRows(p, token, context), context);
      if (!state) continue;
      std::memcpy(state, p.kv_score.At(t), groups.state.row.values);
      Stamp(groups, token, state);
    }
  }
}

}  // namespace attnprep::kernels::cpu
