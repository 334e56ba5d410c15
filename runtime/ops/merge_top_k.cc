#include "runtime/ops/fields.h"
#include "runtime/ops/registry.h"

namespace attnprep::runtime {
namespace {

const bool kMergeTopK = RegisterCheck([](const v1::MergeTopK& op, Checker& c) {
  Size tokens = Size::Tokens(), ranks("ranks", kMaxRanks),
       top_k("columns", kernels::SelectTopK::kMaxTopK);
  kernels::MergeTopK p = {};
  p.scores =
      c.In("scores", op.scores(), {kFp32}, {ranks, tokens, top_k}, Checker::kElements).rows();
  p.indices =
      c.In("indices", op.indices(), {kInt32}, {ranks, tokens, top_k}, Checker::kElements).rows();
  const int32_t columns = *ranks * *top_k;
  c.Require(int64_t{*tokens} * columns <= kMaxRows, "indices", "has over 2^30 entries");
  p.scores_out =
      c.Out("scores_out", op.scores_out(), {kFp32}, {tokens, columns}, Checker::kElements).rows();
  p.indices_out =
      c.Out("indices_out", op.indices_out(), {kInt32}, {tokens, columns}, Checker::kElements)
          .rows();
  if (!c.ok() || !p.indices.data) return;
  p.tokens = *tokens;
  p.ranks = kernels::Divisor(*ranks);
  p.top_k = kernels::Divisor(*top_k);
  c.Emit(kernels::ClearIndices{.tokens = p.tokens, .columns = columns, .out = p.indices_out});
  c.Emit(p);
});

}  // namespace
}  // namespace attnprep::runtime
