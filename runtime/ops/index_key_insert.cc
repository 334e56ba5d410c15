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
  p.norm = LayerNormIn(c, op);
  RotationIn(c, op, tokens, p);
  c.CountTokens(*tokens);
  if (p.slots.size > 0) c.Emit(p);
});

}  // namespace
}  // namespace attnprep::runtime
