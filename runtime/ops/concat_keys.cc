#include "runtime/ops/fields.h"
#include "runtime/ops/registry.h"

namespace attnprep::runtime {
namespace {

const bool kConcatKeys = RegisterCheck([](const v1::ConcatKeys& op, Checker& c) {
  constexpr int32_t kEach = kernels::ConcatKeys::kVectorWidth;
  Size rows("rows", kMaxTokens), heads = Size::Heads(), width("columns", kKvWidth);
  kernels::ConcatKeys p = {};
  p.k_nope = c.In("k_nope", op.k_nope(), {kBf16}, {rows, heads, width}).rows();
  p.k_rope = c.In("k_rope", op.k_rope(), {kBf16}, {rows, kRopeWidth}).rows();
  c.Require(*width % kEach == 0, "k_nope", "has %d columns, which is not a multiple of %d", *width,
            kEach);
  const int32_t whole = *width + kRopeWidth;
  c.Require(int64_t{*rows} * *heads * (whole / kEach) <= kMaxRows, "k_nope",
            "has %d rows of %d heads, whose keys take over 16 GiB; give fewer at a time", *rows,
            *heads);
  p.out = c.Out("k_out", op.k_out(), {kBf16}, {rows, heads, whole}).rows();
  if (!c.ok() || !p.out.data) return;
  p.rows = *rows;
  p.heads = kernels::Divisor(*heads);
  p.vectors = kernels::Divisor(whole / kEach);
  c.Emit(p);
});

}  // namespace
}  // namespace attnprep::runtime
