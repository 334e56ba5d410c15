#include "runtime/ops/fields.h"
#include "runtime/ops/registry.h"

namespace attnprep::runtime {
namespace {

void Check(const v1::DropPadding& op, Checker& c) {
  Size tokens = Size::Tokens();
  kernels::DropPadding p = {};
  p.slots = Int64sIn(c, "slots", op.slots(), tokens);
  p.tokens = c.InRange("tokens", op.tokens(), 0, kMaxTokens);
  p.token_count = OptionalInt32sIn(c, "token_count", op.token_count(), 1);
  p.out =
      c.Out("slots_out", op.slots_out(), {kInt64}, {tokens}, Checker::kElements).vector<int64_t>();
  if (*tokens > 0) c.Emit(p);
}

const bool kDropPadding = RegisterCheck<v1::DropPadding, Check>();

}  // namespace
}  // namespace attnprep::runtime
