#include <cstring>

#include "kernels/cpu/row.h"
#include "kernels/ops/pack_query/op.h"

namespace attnprep::kernels::cpu {
namespace {

// Values that are only moved keep their bits, even those of a NaN.
void CopyUnrotated(const PackQuery& p, int32_t t, int32_t h) {
  auto* out = p.q_out.At<uint16_t>(t, h);
  std::memcpy(out, p.q_nope.At(t, h), kKvWidth * sizeof *out);
  if (p.rope_out && p.q_rope.data && !p.rope.data)
    std::memcpy(out + kKvWidth, p.q_rope.At(t, h), kRopeWidth * sizeof *out);
}

}  // namespace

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

}  // namespace attnprep::kernels::cpu
