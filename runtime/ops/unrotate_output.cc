#include <algorithm>

#include "runtime/ops/fields.h"
#include "runtime/ops/registry.h"

namespace attnprep::runtime {
namespace {

constexpr uint32_t kDefaultGroupHeads = 8;

const bool kUnrotateOutput = RegisterCheck([](const v1::UnrotateOutput& op, Checker& c) {
  Size tokens = Size::Tokens(), heads = Size::Heads();
  kernels::UnrotateOutput p = {};
  p.attention = c.In("attention", op.attention(), {kBf16}, {tokens, heads, kKvWidth}).rows();
  RopeIn(c, op, true, tokens, p);
  p.live = ValidIn(c, op.valid(), tokens);
  const int32_t each = c.InRange(
      "group_heads", op.group_heads() != 0 ? op.group_heads() : kDefaultGroupHeads, 1, kMaxHeads);
  c.Require(*heads % each == 0, "group_heads", "is %d, which does not divide attention's %d heads",
            each, *heads);
  p.group_heads = kernels::Divisor(each);
  const int32_t groups = *heads / each, width = each * kKvWidth;
  p.values =
      c.Out("values_out", op.values_out(), {op.bf16() ? kBf16 : kFp8}, {groups, tokens, width})
          .rows();
  if (op.bf16()) {
    c.Require(op.scale_group() == 0 && !op.packed_scales() && !Given(op.scales_out()), "bf16",
              "is set, and so is a field of the scales, which only FP8 has");
  } else {
    const uint32_t group = op.scale_group() != 0 ? op.scale_group() : 128;
    if (!c.Require(group == 128 || group == 32, "scale_group", "is %d, but must be 128 or 32",
                   group))
      return;
    p.scale_group = group;
    p.packed_scales = op.packed_scales();
    const int32_t words = width / p.scale_group / (p.packed_scales ? 4 : 1);
    const int64_t padded = kernels::RoundUp(*tokens, kernels::UnrotateOutput::kTokenMultiple);
    p.scales = c.Out("scales_out", op.scales_out(), {p.packed_scales ? kInt32 : kFp32},
                     {groups, words, padded}, Checker::kElements)
                   .rows();
  }
  p.tokens = *tokens;
  p.heads = *heads;
  if (p.values.data) c.Emit(p);
});

}  // namespace
}  // namespace attnprep::runtime
