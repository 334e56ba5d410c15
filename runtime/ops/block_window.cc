#include "runtime/ops/fields.h"
#include "runtime/ops/registry.h"

namespace attnprep::runtime {
namespace {

// Each entry of the output looks through its block.
constexpr int32_t kLongestBlock = 64;
// FlashMLA's decode kernels take index rows in multiples of this.
constexpr int32_t kDecodeColumns = 64;

const bool kBlockWindowIndices = RegisterCheck([](const v1::BlockWindowIndices& op, Checker& c) {
  Size tokens = Size::Tokens();
  kernels::BlockWindow p = {};
  p.positions = Int64sIn(c, "positions", op.positions(), tokens);
  LookupIn(c, op, tokens, p);
  p.window = c.InRange("window", op.window(), 1, kMaxColumns);
  p.max_block = c.InRange("max_block", op.max_block(), 1, kLongestBlock);
  const int64_t columns = kernels::RoundUp(p.window + p.max_block, kDecodeColumns);
  c.Require(*tokens * columns <= kMaxRows, "slots_out", "has %d x %d entries, but the limit is %d",
            *tokens, columns, kMaxRows);
  p.columns = columns;
  p.out =
      c.Out("slots_out", op.slots_out(), {kInt32}, {tokens, 1, columns}, Checker::kElements).rows();
  p.lengths = Int32sOut(c, "lengths_out", op.lengths_out(), tokens);
  p.tokens = *tokens;
  if (*tokens > 0) c.Emit(p);
});

}  // namespace
}  // namespace attnprep::runtime
