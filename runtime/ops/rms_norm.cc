#include "runtime/ops/fields.h"
#include "runtime/ops/registry.h"

namespace attnprep::runtime {
namespace {

const bool kRmsNorm = RegisterCheck([](const v1::RmsNorm& op, Checker& c) {
  Size tokens = Size::Tokens(), width("columns", kernels::RmsNorm::kMaxWidth);
  kernels::RmsNorm p = {};
  p.x = c.In("x", op.x(), {kBf16}, {tokens, width}).rows();
  c.Require(*width > 0 && *width % 8 == 0, "x", "has %d columns, but must have a multiple of 8",
            *width);
  p.norm = {.weight = WeightIn(c, "weight", op.weight(), *width), .eps = Epsilon(c, op.eps())};
  p.out = c.Out("out", op.out(), {kBf16}, {tokens, width}).rows();
  p.tokens = *tokens;
  p.width = *width;
  if (p.out.data) c.Emit(p);
});

}  // namespace
}  // namespace attnprep::runtime
