#include "runtime/ops/fields.h"
#include "runtime/ops/registry.h"

namespace attnprep::runtime {
namespace {

const bool kRotateQuery = RegisterCheck([](const v1::RotateQuery& op, Checker& c) {
  Size tokens = Size::Tokens(), heads = Size::Heads();
  kernels::RotateQuery p = {};
  const Bound q = c.In("q_rope", op.q_rope(), {kBf16}, {tokens, heads, kRopeWidth});
  p.q = q.rows();
  RopeIn(c, op, true, tokens, p);
  p.live = ValidIn(c, op.valid(), tokens);
  p.q_out = c.Out("q_out", op.q_out(), {kBf16}, {tokens, heads, kRopeWidth}, Checker::kVectors, &q)
                .rows();
  p.tokens = *tokens;
  p.heads = *heads;
  if (p.q_out.data) c.Emit(p);
});

}  // namespace
}  // namespace attnprep::runtime
