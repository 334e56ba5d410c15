#include <algorithm>

#include "runtime/ops/fields.h"
#include "runtime/ops/registry.h"

namespace attnprep::runtime {
namespace {

const bool kSelectTopK = RegisterCheck([](const v1::SelectTopK& op, Checker& c) {
  Size tokens = Size::Tokens(), width("columns", kMaxColumns);
  kernels::SelectTopK p = {};
  const Bound scores =
      c.In("scores", op.scores(), {kFp32, kBf16}, {tokens, width}, Checker::kElements);
  p.scores = scores.rows();
  p.bf16 = scores.dtype == kBf16;
  p.top_k = c.InRange("top_k", op.top_k(), 1, kernels::SelectTopK::kMaxTopK);
  p.lengths = OptionalInt32sIn(c, "lengths", op.lengths(), tokens);
  if (!Given(op.lengths())) p.positions = Int64sIn(c, "positions", op.positions(), tokens);
  p.ratio = RatioIn(c, std::max(op.ratio(), 1u));
  p.starts = OptionalInt32sIn(c, "starts", op.starts(), tokens);
  p.live = ValidIn(c, op.valid(), tokens);
  p.out = c.Out("indices_out", op.indices_out(), {kInt32}, {tokens, p.top_k}, Checker::kElements)
              .rows();
  p.tokens = *tokens;
  p.width = *width;
  if (*tokens > 0) c.Emit(p);
});

}  // namespace
}  // namespace attnprep::runtime
