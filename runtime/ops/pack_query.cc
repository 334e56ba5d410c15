#include "runtime/ops/fields.h"
#include "runtime/ops/registry.h"

namespace attnprep::runtime {
namespace {

const bool kPackQuery = RegisterCheck([](const v1::PackQuery& op, Checker& c) {
  Size tokens = Size::Tokens(), heads = Size::Heads();
  kernels::PackQuery p = {};
  p.q_nope = c.In("q_nope", op.q_nope(), {kBf16}, {tokens, heads, kKvWidth}).rows();
  const bool rotary = HasRotaryPart(op.q_rope());
  if (rotary) p.q_rope = c.In("q_rope", op.q_rope(), {kBf16}, {tokens, heads, kRopeWidth}).rows();
  c.Require(rotary || !Given(op.rope_table()), "rope_table",
            "is given, but there is no q_rope to rotate");
  RopeIn(c, op, Given(op.rope_table()), tokens, p);
  p.live = ValidIn(c, op.valid(), tokens);
  p.fp8 = op.has_q_scale();
  p.scale = ScaleOr1(c, "q_scale", op.has_q_scale(), op.q_scale());
  p.gain = 1 / p.scale;
  if (op.has_view()) {
    const kernels::Pages pages =
        c.View("view", op.view(), Checker::kGeometry, kernels::LatentFormats::kIds);
    p.round_once = p.fp8 && pages.encoding.round_once;
  }
  p.rope_out = rotary || op.pad_rope();
  p.padded_heads = PaddedHeads(c, op.padded_heads(), heads);
  p.q_out = c.Out("q_out", op.q_out(), {p.fp8 ? kFp8 : kBf16},
                  {tokens, p.padded_heads, kKvWidth + (p.rope_out ? kRopeWidth : 0)})
                .rows();
  p.tokens = *tokens;
  p.heads = *heads;
  if (p.q_out.data) c.Emit(p);
});

}  // namespace
}  // namespace attnprep::runtime
