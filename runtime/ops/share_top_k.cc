#include <algorithm>

#include "runtime/ops/fields.h"
#include "runtime/ops/registry.h"

namespace attnprep::runtime {
namespace {

const bool kShareTopK = RegisterCheck([](const v1::ShareTopK& op, Checker& c) {
  Size tokens = Size::Tokens(), width("columns", kMaxColumns),
       top_k("columns", kernels::SelectTopK::kMaxTopK);
  kernels::ShareTopK p = {};
  const Bound scores =
      c.In("scores", op.scores(), {kFp32, kBf16}, {tokens, width}, Checker::kElements);
  p.scores = scores.rows();
  p.bf16 = scores.dtype == kBf16;
  p.starts = OptionalInt32sIn(c, "starts", op.starts(), tokens);
  p.indices = c.In("indices", op.indices(), {kInt32}, {tokens, top_k}, Checker::kElements).rows();
  const v1::ContextParallel& parallel = op.context_parallel();
  p.ranks = c.InRange("context_parallel.size", parallel.size(), 1, kMaxRanks);
  p.rank = c.InRange("context_parallel.rank", parallel.rank(), 0, p.ranks - 1);
  p.interleave = kernels::Divisor(c.InRange("context_parallel.interleave",
                                            std::max(parallel.interleave(), 1u), 1, kMaxColumns));
  c.Require(int64_t{*tokens} * *top_k <= kMaxRows, "indices", "has over 2^30 entries");
  p.scores_out =
      c.Out("scores_out", op.scores_out(), {kFp32}, {tokens, top_k}, Checker::kElements).rows();
  p.indices_out =
      c.Out("indices_out", op.indices_out(), {kInt32}, {tokens, top_k}, Checker::kElements).rows();
  if (!c.ok() || !p.indices.data) return;
  p.tokens = *tokens;
  p.width = *width;
  p.top_k = kernels::Divisor(*top_k);
  c.Emit(p);
});

}  // namespace
}  // namespace attnprep::runtime
