#include <algorithm>
#include <bit>

#include "runtime/ops/fields.h"
#include "runtime/ops/registry.h"

namespace attnprep::runtime {
namespace {

const bool kIndexKeyInsert = RegisterCheck([](const v1::IndexKeyInsert& op, Checker& c) {
  Size tokens = Size::Tokens();
  kernels::IndexKeyInsert p = {};
  p.k = c.In("k", op.k(), {kBf16}, {tokens, kIndexWidth}).rows();
  p.slots = SlotsIn(c, "slots", op.slots(), tokens);
  p.pages = IndexView(c, op.view(), Checker::kInsert);
  if (op.rms_norm()) {
    c.Require(!Given(op.norm_bias()), "norm_bias", "is given, but an RMSNorm has none");
    p.norm = RmsNormIn(c, op, kIndexWidth);
  } else {
    p.norm = LayerNormIn(c, op);
  }
  p.ratio = c.InRange("ratio", std::max(op.ratio(), 1u), 1, kMaxColumns);
  c.Require(std::has_single_bit<uint32_t>(p.ratio), "ratio", "is %d, which is not a power of two",
            p.ratio);
  RotationIn(c, op, tokens, p);
  c.CountTokens(*tokens);
  if (p.slots.size > 0) c.Emit(p);
});

}  // namespace
}  // namespace attnprep::runtime
