#include <algorithm>

#include "kernels/cpu/row.h"
#include "kernels/ops/unrotate_output/op.h"

namespace attnprep::kernels::cpu {
namespace {

Row Unrotated(const std::byte* from, const Floats& angles) {
  constexpr int kPairs = kRopeWidth / 2, kFirst = kKvWidth - kRopeWidth;
  Row row = Row::Load(from, kKvWidth);
  for (int i = 0; i < kPairs; ++i) {
    RotatePair(row[kFirst + 2 * i], row[kFirst + 2 * i + 1], angles[i], -angles[kPairs + i]);
  }
  return row;
}

void StoreGroups(const UnrotateOutput& p, int32_t t, int32_t head, Row& row) {
  for (int32_t part = 0; part < kKvWidth / p.scale_group; ++part) {
    const std::span<float> group = row.values().subspan(part * p.scale_group, p.scale_group);
    float amax = 0;
    for (const float x : group) amax = std::max(amax, fabsf(x));
    const Scale scale = UnrotateOutput::ScaleFor(amax);
    for (float& x : group) x *= scale.Inverse();
    p.StoreScale(t, head, part, scale);
  }
  row.StoreE4m3(p.ValuesAt(t, head));
}

}  // namespace

void Run(const UnrotateOutput& p, const Context& context) {
  for (int32_t t = 0; t < p.tokens; ++t) {
    const int64_t position = p.positions[t];
    const bool covered = CheckPosition(p.rope, position, context, p.live(t));
    for (int32_t h = 0; h < p.heads; ++h) {
      Row row = covered ? Unrotated(p.attention.At(t, h), p.rope.At(position)) : Row(kKvWidth);
      CheckFinite(row.Finite(), context, p.live(t));
      if (p.scale_group != 0) {
        StoreGroups(p, t, h, row);
      } else {
        row.Store(p.ValuesAt(t, h));
      }
    }
  }
}

}  // namespace attnprep::kernels::cpu
