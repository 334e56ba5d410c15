#include "runtime/ops/fields.h"
#include "runtime/ops/registry.h"

namespace attnprep::runtime {
namespace {

const bool kCompressedSlots = RegisterCheck([](const v1::CompressedSlots& op, Checker& c) {
  Size tokens = Size::Tokens();
  kernels::CompressedSlots p = {};
  p.positions = Int64sIn(c, "positions", op.positions(), tokens);
  LookupIn(c, op, tokens, p);
  p.ratio = RatioIn(c, op.ratio());
  p.out =
      c.Out("slots_out", op.slots_out(), {kInt64}, {tokens}, Checker::kElements).vector<int64_t>();
  if (*tokens > 0) c.Emit(p);
});

}  // namespace
}  // namespace attnprep::runtime
