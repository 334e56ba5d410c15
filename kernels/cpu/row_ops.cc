// The operations that treat each row on its own: queries and inserts.
#include <algorithm>
#include <cstring>

#include "kernels/cpu/ops.h"
#include "kernels/cpu/row.h"

namespace attnprep::kernels::cpu {
namespace {

bool CheckPosition(const RopeTable& rope, int64_t position, const Context& context,
                   bool live = true) {
  context.CountIf(live && !rope.Covers(position), Fault::kPosition);
  return rope.Covers(position);
}

void CheckFinite(bool finite, const Context& context, bool live = true) {
  context.CountIf(live && !finite, Fault::kNonFinite);
}

void PrepareQuery(const QNormRopeKvInsert& p, int32_t t, const Context& context) {
  const int64_t position = p.positions.Or(t, 0);
  const bool covered = CheckPosition(p.rope, position, context, p.live(t));
  for (int32_t h = 0; h < p.padded_heads; ++h) {
    Row row(kKvWidth);
    if (covered && h < p.heads) {
      row = Row::Load(p.q.At(t, h), kKvWidth, p.half);
      CheckFinite(row.RmsNorm(p.eps), context, p.live(t));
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

// The rotary part of a key or query of V3.2 or GLM. Zeros if `from` is null.
Row RotaryPart(const std::byte* from, const RopeTable& rope, int64_t position, bool round_once) {
  if (!from) return Row(kRopeWidth);
  Row row = Row::Load(from, kRopeWidth);
  row.Rotate(rope, position);
  if (!round_once) row.Round();
  return row;
}

// Values that are only moved keep their bits, even those of a NaN.
void CopyUnrotated(const PackQuery& p, int32_t t, int32_t h) {
  auto* out = p.q_out.At<uint16_t>(t, h);
  std::memcpy(out, p.q_nope.At(t, h), kKvWidth * sizeof *out);
  if (p.rope_out && p.q_rope.data && !p.rope.data)
    std::memcpy(out + kKvWidth, p.q_rope.At(t, h), kRopeWidth * sizeof *out);
}

}  // namespace

void Run(const QNormRopeKvInsert& p, const Context& context) {
  for (int32_t t = 0; t < p.tokens; ++t) {
    if (p.padded_heads > 0) PrepareQuery(p, t, context);
    if (t < p.slots.size) InsertKv(p, t, context);
  }
}

void Run(const RmsNorm& p, const Context&) {
  for (int32_t t = 0; t < p.tokens; ++t) {
    const Floats x = {p.x.At(t), true};
    double squares = 0;
    for (int i = 0; i < p.width; ++i) squares += double{x[i]} * x[i];
    const float gain = 1 / sqrtf(static_cast<float>(squares) / p.width + p.norm.eps);
    for (int i = 0; i < p.width; ++i)
      p.out.At<uint16_t>(t)[i] = ToHalf(x[i] * gain * p.norm.weight[i], Half::kBf16);
  }
}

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
    if (p.pages.encoding.format == PageFormat::kFp8) row.Divide(p.kv_scale);
    row.StoreKv(p.pages.encoding, to);
  }
}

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

void Run(const PackQuery& p, const Context& context) {
  for (int32_t t = 0; t < p.tokens; ++t) {
    const int64_t position = p.positions.Or(t, 0);
    const bool covered = CheckPosition(p.rope, position, context, p.live(t));
    for (int32_t h = 0; h < p.padded_heads; ++h) {
      const bool live = covered && h < p.heads;
      Row row = live ? Row::Load(p.q_nope.At(t, h), kKvWidth) : Row(kKvWidth);
      if (p.rope_out) {
        row.Append(RotaryPart(live && p.q_rope.data ? p.q_rope.At(t, h) : nullptr, p.rope, position,
                              p.round_once));
      }
      CheckFinite(row.Finite(), context, p.live(t));
      if (p.fp8) {
        p.round_once ? row.Divide(p.scale) : row.Multiply(p.gain);
        row.StoreE4m3(p.q_out.At(t, h));
      } else {
        row.Store(p.q_out.At(t, h));
        if (live) CopyUnrotated(p, t, h);
      }
    }
  }
}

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

void Run(const IndexKeyInsert& p, const Context& context) {
  for (int32_t t = 0; t < p.slots.size; ++t) {
    const RowAddress to = p.pages.ForWrite(p.slots[t], context);
    const int64_t position = p.positions.Or(t, 0);
    if (!to.values || !CheckPosition(p.rope, position, context)) continue;
    Row row = Row::Load(p.k.At(t), kIndexWidth);
    if (p.norm.weight.data) {
      row.LayerNorm(p.norm);
      if (!p.pages.encoding.round_once) row.Round();
    }
    row.Rotate(p.rope, position, p.rotation);
    row.StoreIndex(p.pages.encoding, to);
    CheckFinite(row.Finite(), context);
  }
}

void Run(const ClearIndices& p, const Context&) {
  for (int32_t t = 0; t < p.tokens; ++t) std::fill_n(p.out.At<int32_t>(t), p.columns, kNone);
}

}  // namespace attnprep::kernels::cpu
