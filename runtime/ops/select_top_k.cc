#include <algorithm>

#include "runtime/ops/fields.h"
#include "runtime/ops/registry.h"

namespace attnprep::runtime {
namespace {

// Call it once `p` has its K and its scores.
void CandidatesIn(Checker& c, const v1::SelectTopK& op, Size& tokens, kernels::SelectTopK& p) {
  constexpr int kMaxBlock = 64;
  p.block = kernels::Divisor(c.InRange("block", std::max(op.block(), 1u), 1, kMaxBlock));
  p.compact_scores = op.compact_scores();
  if (!Given(op.candidates()) && !p.compact_scores) return;
  Size count("candidates", kMaxColumns / kMaxBlock);
  p.candidates =
      c.In("candidates", op.candidates(), {kInt32}, {tokens, count}, Checker::kElements).rows();
  p.candidate_count = *count;
  const int64_t entries = int64_t{*count} * p.block.value();
  c.Require(entries >= p.top_k, "candidates", "has blocks of %d scores in all, but top_k is %d",
            entries, p.top_k);
  if (!p.compact_scores) return;
  c.Require(p.width >= entries, "scores", "has %d columns, but the candidates have %d scores",
            p.width, entries);
  c.Require(!Given(op.starts()), "starts", "is given, but compact scores begin at column 0");
}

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
  p.width = *width;
  CandidatesIn(c, op, tokens, p);
  p.out = c.Out("indices_out", op.indices_out(), {kInt32}, {tokens, p.top_k}, Checker::kElements)
              .rows();
  p.tokens = *tokens;
  if (*tokens > 0) c.Emit(p);
});

}  // namespace
}  // namespace attnprep::runtime
