#include "runtime/ops/fields.h"
#include "runtime/ops/registry.h"

namespace attnprep::runtime {
namespace {

const bool kDropPadding = RegisterCheck([](const v1::DropPadding& op, Checker& c) {
  Size tokens = Size::Tokens();
  kernels::DropPadding p = {};
  p.slots = Int64sIn(c, "slots", op.slots(), tokens);
  p.tokens = c.InRange("tokens", op.tokens(), 0, kMaxTokens);
  p.token_count = OptionalInt32sIn(c, "token_count", op.token_count(), 1);
  p.out =
      c.Out("slots_out", op.slots_out(), {kInt64}, {tokens}, Checker::kElements).vector<int64_t>();
  if (*tokens > 0) c.Emit(p);
});

}  // namespace
}  // namespace attnprep::runtime
