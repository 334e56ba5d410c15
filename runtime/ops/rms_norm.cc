#include "runtime/ops/fields.h"
#include "runtime/ops/registry.h"

namespace attnprep::runtime {
namespace {

using Layout = kernels::RmsNorm::ScaleLayout;
static_assert(v1::ScaleLayout_MAX == static_cast<int>(Layout::kMxfp8));

// Call it once `p` has its sizes.
void ScalesOut(Checker& c, const v1::RmsNorm& op, kernels::RmsNorm& p) {
  if (!c.Require(v1::ScaleLayout_IsValid(op.scale_layout()), "scale_layout",
                 "is %d, which is not a ScaleLayout", op.scale_layout()))
    return;
  p.layout = static_cast<Layout>(op.scale_layout());
  if (p.layout == Layout::kNone) {
    c.Require(!Given(op.scales_out()), "scales_out", "is given, but scale_layout is not");
    return;
  }
  c.Require(p.width % 128 == 0, "x", "has %d columns, but FP8 needs a multiple of 128", p.width);
  const bool packed = p.layout == Layout::kPacked;
  const int32_t word = packed ? 512 : 128;
  p.padded_width = kernels::RoundUp(p.width, word);
  p.padded_tokens = kernels::RoundUp(p.tokens, p.layout == Layout::kMxfp8 ? 128 : 4);
  const int32_t words = p.padded_width / word;
  p.scales =
      (p.layout == Layout::kMxfp8 ? c.Out("scales_out", op.scales_out(), {kUint8},
                                          {p.padded_tokens / 128, words, 512}, Checker::kElements)
                                  : c.Out("scales_out", op.scales_out(), {packed ? kInt32 : kFp32},
                                          {words, p.padded_tokens}, Checker::kElements))
          .rows();
}

const bool kRmsNorm = RegisterCheck([](const v1::RmsNorm& op, Checker& c) {
  Size tokens = Size::Tokens(), width("columns", kernels::RmsNorm::kMaxWidth);
  kernels::RmsNorm p = {};
  p.x = c.In("x", op.x(), {kBf16}, {tokens, width}).rows();
  c.Require(*width > 0 && *width % 8 == 0, "x", "has %d columns, but must have a multiple of 8",
            *width);
  p.norm = {.weight = WeightIn(c, "weight", op.weight(), *width), .eps = Epsilon(c, op.eps())};
  p.out = c.Out("out", op.out(), {op.scale_layout() ? kFp8 : kBf16}, {tokens, width}).rows();
  p.padded_tokens = p.tokens = *tokens;
  p.padded_width = p.width = *width;
  ScalesOut(c, op, p);
  if (p.out.data) c.Emit(p);
});

}  // namespace
}  // namespace attnprep::runtime
