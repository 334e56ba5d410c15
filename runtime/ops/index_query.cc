#include <algorithm>
#include <cmath>

#include "runtime/ops/fields.h"
#include "runtime/ops/registry.h"
#include "runtime/ops/view.h"

namespace attnprep::runtime {
namespace {

const bool kIndexQuery = RegisterCheck([](const v1::IndexQuery& op, Checker& c) {
  Size tokens = Size::Tokens(), heads = Size::Heads();
  kernels::IndexQuery p = {};
  p.q = c.In("q", op.q(), {kBf16}, {tokens, heads, kIndexWidth}).rows();
  const Bound weights =
      c.In("weights", op.weights(), {kBf16, kFp32}, {tokens, heads}, Checker::kElements);
  p.weights = weights.rows();
  p.bf16_weights = weights.dtype == kBf16;
  RotationIn(c, op, tokens, p);
  p.live = ValidIn(c, op.valid(), tokens);
  const kernels::Pages keys = IndexView(c, op.view(), Checker::kGeometry);
  p.encoding = keys.encoding;
  if (p.encoding.format == kernels::IndexFp8Packed::kId) p.encoding.format = kernels::IndexFp8::kId;
  const FormatTraits format = TraitsOf(p.encoding.format);
  c.Require(v1::ScaleRule_IsValid(op.scale_rule()), "scale_rule", "is %d, which is not a ScaleRule",
            op.scale_rule());
  p.encoding.rule =
      op.scale_rule() && c.ok() ? ToScaleRule(op.scale_rule()) : kernels::ScaleRule::kPow2Amax;
  p.softmax_scale = op.has_softmax_scale() ? ScaleOr1(c, "softmax_scale", true, op.softmax_scale())
                                           : 1 / std::sqrt(double{kIndexWidth});
  p.head_scale = op.has_head_scale() ? ScaleOr1(c, "head_scale", true, op.head_scale())
                                     : 1 / std::sqrt(std::max(*heads, 1));
  p.values_out = c.Out("values_out", op.values_out(), {format.e4m3 ? kFp8 : kUint8},
                       {tokens, heads, keys.row.values})
                     .rows();
  if (format.scales == 1) {
    c.Require(!Given(op.scales_out()), "scales_out",
              "is given, but FP8 scales are folded into weights_out");
  } else {
    p.scales_out = c.Out("scales_out", op.scales_out(), {kUint8}, {tokens, heads, keys.row.scales},
                         Checker::kElements)
                       .rows();
  }
  p.weights_out =
      c.Out("weights_out", op.weights_out(), {kFp32}, {tokens, heads}, Checker::kElements).rows();
  p.tokens = *tokens;
  p.heads = *heads;
  if (p.q.data) c.Emit(p);
});

}  // namespace
}  // namespace attnprep::runtime
