#include "runtime/ops/fields.h"
#include "runtime/ops/registry.h"

namespace attnprep::runtime {
namespace {

const bool kMaskEmptyRows = RegisterCheck([](const v1::MaskEmptyRows& op, Checker& c) {
  Size tokens = Size::Tokens(), heads = Size::Heads(), width("values", 1 << 16);
  kernels::MaskEmptyRows p = {};
  p.lengths = Int32sIn(c, "lengths", op.lengths(), tokens);
  c.Require(Given(op.lse_out()) || Given(op.attention_out()), "lse_out",
            "is missing, and so is attention_out");
  if (Given(op.lse_out())) {
    p.lse = c.Out("lse_out", op.lse_out(), {kFp32}, {tokens, heads}, Checker::kElements).rows();
  }
  if (Given(op.attention_out())) {
    p.attention =
        c.Out("attention_out", op.attention_out(), {kBf16, kFp16}, {tokens, heads, width}).rows();
    c.Require(*width % 8 == 0, "attention_out",
              "has %d values a head, which is not a multiple of 8", *width);
  }
  p.heads = *heads;
  p.head_bytes = 2 * *width;
  if (p.lse.data || p.attention.data) c.Emit(p);
});

}  // namespace
}  // namespace attnprep::runtime
