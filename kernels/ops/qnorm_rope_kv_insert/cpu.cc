#include <algorithm>

#include "kernels/cpu/row.h"
#include "kernels/ops/qnorm_rope_kv_insert/op.h"

namespace attnprep::kernels::cpu {
namespace {

// Returns whether the values that a GPU reads are finite.
bool Normalize(const QNormRopeKvInsert& p, Row& row) {
  if (!p.skip_q_norm) return row.RmsNorm(p.eps);
  const auto read = row.values().last(p.only_turns_tails() ? kRopeWidth : kKvWidth);
  return std::ranges::all_of(read, [](float x) { return IsFinite(x); });
}

void PrepareQuery(const QNormRopeKvInsert& p, int32_t t, const Context& context) {
  const int64_t position = p.positions.Or(t, 0);
  const bool covered = CheckPosition(p.rope, position, context, p.live(t));
  for (int32_t h = 0; h < p.padded_heads; ++h) {
    Row row(kKvWidth);
    if (covered && h < p.heads) {
      row = Row::Load(p.q.At(t, h), kKvWidth, p.half);
      CheckFinite(Normalize(p, row), context, p.live(t));
      row.Rotate(p.rope, position);
    }
    if (p.fp8()) {
      row.Multiply(p.q_gain);
      row.StoreE4m3(p.q_out.At(t, h));
    } else {
      row.Store(p.q_out.At(t, h), p.half);
    }
  }
}

void InsertKv(const QNormRopeKvInsert& p, int32_t t, const Context& context) {
  const RowAddress to = p.pages.ForWrite(p.slots[t], context);
  const int64_t position = p.positions.Or(t, 0);
  if (!to.values) return;
  if (!p.rope.Covers(position)) {
    if (p.padded_heads == 0) context.Count(Fault::kPosition);  // Else the query counted it.
    return;
  }
  Row row = Row::Load(p.kv.At(t), kKvWidth, p.half);
  bool finite = true;
  if (p.kv_norm_weight.data) {
    finite = row.RmsNorm(p.eps, p.kv_norm_weight);
    row.Round(p.half);
  }
  row.Rotate(p.rope, position);
  CheckFinite(finite && row.Finite(), context);
  if (p.fp8()) row.Multiply(p.kv_gain);
  row.StoreKv(p.pages.encoding, to);
}

}  // namespace

void Run(const QNormRopeKvInsert& p, const Context& context) {
  for (int32_t t = 0; t < p.tokens; ++t) {
    if (p.padded_heads > 0) PrepareQuery(p, t, context);
    if (t < p.slots.size) InsertKv(p, t, context);
  }
}

}  // namespace attnprep::kernels::cpu
