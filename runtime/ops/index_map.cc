#include <algorithm>

#include "runtime/ops/fields.h"
#include "runtime/ops/registry.h"

namespace attnprep::runtime {
namespace {

using kernels::Divisor;
using kernels::IndexMap;

// FlashMLA's prefill kernels take index rows in multiples of this.
constexpr int kPrefillColumns = 128;

Bound IndicesIn(Checker& c, Field field, const v1::Tensor& tensor, Size& tokens, IndexMap& p) {
  Size top_k("columns", kMaxColumns / 4);
  const Bound indices = c.In(field, tensor, {kInt32}, {tokens, top_k}, Checker::kElements);
  c.Require(*top_k > 0 || p.kind == IndexMap::Kind::kCombined, field, "has no columns");
  p.indices = indices.rows();
  p.top_k = *top_k;
  return indices;
}

void RowsOut(Checker& c, Field field, const v1::Tensor& tensor, Size& tokens, IndexMap& p,
             const Bound* in_place = nullptr) {
  p.out = c.Out(field, tensor, {kInt32}, {tokens, p.columns}, Checker::kElements, in_place).rows();
}

void Emit(Checker& c, const Size& tokens, IndexMap& p) {
  p.tokens = *tokens;
  if (*tokens > 0) c.Emit(p);
}

// What GlobalTopK and RemapIndices share. Call it after their other inputs.
template <typename Op>
void TopKOut(Checker& c, const Op& op, const Bound& indices, Size& tokens, IndexMap& p) {
  if (Given(op.positions())) p.positions = Int64sIn(c, "positions", op.positions(), tokens);
  p.ratio = RatioIn(c, std::max(op.ratio(), 1u));
  p.translated_tokens = *tokens;
  p.columns =
      kernels::RoundUp(p.top_k, std::max(c.InRange("pad_to", op.pad_to(), 0, kMaxColumns), 1));
  RowsOut(c, "slots_out", op.slots_out(), tokens, p, &indices);
  p.lengths = Int32sOut(c, "lengths_out", op.lengths_out(), tokens);
}

void ContextParallelIn(Checker& c, const v1::ContextParallel& parallel, IndexMap& p) {
  p.ranks = Divisor(c.InRange("context_parallel.size", parallel.size(), 1, kMaxRanks));
  p.rank = c.InRange("context_parallel.rank", parallel.rank(), 0, p.ranks.value() - 1);
  const uint32_t interleave = std::max(parallel.interleave(), 1u);
  if (c.Require(p.table.page_rows.value() % interleave == 0, "context_parallel.interleave",
                "is %d, which does not divide a page's %d rows", interleave,
                p.table.page_rows.value())) {
    p.interleave = Divisor(interleave);
  }
  p.rank_stride = c.InRange("context_parallel.rank_stride", parallel.rank_stride(), 0, INT32_MAX);
}

const bool kGlobalTopK = RegisterCheck([](const v1::GlobalTopK& op, Checker& c) {
  Size tokens = Size::Tokens();
  IndexMap p = {.kind = IndexMap::Kind::kTopK, .compact = true};
  const Bound indices = IndicesIn(c, "indices", op.indices(), tokens, p);
  LookupIn(c, op, tokens, p);
  TopKOut(c, op, indices, tokens, p);
  Emit(c, tokens, p);
});

const bool kRemapIndices = RegisterCheck([](const v1::RemapIndices& op, Checker& c) {
  Size tokens = Size::Tokens(), prefills = Size::Requests();
  IndexMap p = {.kind = IndexMap::Kind::kTopK, .compact = op.compact()};
  const Bound indices = IndicesIn(c, "indices", op.indices(), tokens, p);
  LookupIn(c, op, tokens, p);
  if (op.page_stride_rows() != 0) {
    c.Require(!Given(op.block_table().slot_map()) && p.table.shift == 0, "page_stride_rows",
              "cannot be combined with a slot_map, or with a table of tokens");
    p.table.page_stride_rows =
        c.InRange("page_stride_rows", op.page_stride_rows(), p.table.page_rows.value(),
                  INT32_MAX / std::max(p.table.pages, 1u));
  }
  if (op.has_context_parallel()) ContextParallelIn(c, op.context_parallel(), p);
  if (Given(op.prefill_request()) || Given(op.prefill_starts())) {
    p.prefill_request = Int32sIn(c, "prefill_request", op.prefill_request(), tokens);
    p.prefill_starts = Int32sIn(c, "prefill_starts", op.prefill_starts(), prefills);
  }
  TopKOut(c, op, indices, tokens, p);
  const bool apart = op.safe_lengths() || Given(op.safe_lengths_out());
  c.Require(!apart || !op.raise_lengths(), "raise_lengths", "is set, and so is safe_lengths");
  if (apart) p.safe_lengths = Int32sOut(c, "safe_lengths_out", op.safe_lengths_out(), tokens);
  if (op.raise_lengths()) std::swap(p.lengths, p.safe_lengths);
  Emit(c, tokens, p);
});

const bool kWindowIndices = RegisterCheck([](const v1::WindowIndices& op, Checker& c) {
  Size tokens = Size::Tokens();
  IndexMap p = {.kind = IndexMap::Kind::kWindow, .compact = true};
  p.positions = Int64sIn(c, "positions", op.positions(), tokens);
  LookupIn(c, op, tokens, p);
  p.translated_tokens = *tokens;
  p.columns = p.window = c.InRange("window", op.window(), 1, kMaxColumns);
  p.out = c.Out("slots_out", op.slots_out(), {kInt32}, {tokens, 1, p.columns}, Checker::kElements)
              .rows();
  p.lengths = Int32sOut(c, "lengths_out", op.lengths_out(), tokens);
  Emit(c, tokens, p);
});

const bool kCompressedIndices = RegisterCheck([](const v1::CompressedIndices& op, Checker& c) {
  Size tokens = Size::Tokens();
  IndexMap p = {.kind = IndexMap::Kind::kCompressed, .compact = true};
  p.positions = Int64sIn(c, "positions", op.positions(), tokens);
  LookupIn(c, op, tokens, p);
  p.translated_tokens = *tokens - c.InRange("prefill_tokens", op.prefill_tokens(), 0, *tokens);
  p.ratio = RatioIn(c, op.ratio());
  p.columns = c.InRange("width", op.width(), 1, kMaxColumns);
  RowsOut(c, "slots_out", op.slots_out(), tokens, p);
  p.lengths = Int32sOut(c, "lengths_out", op.lengths_out(), tokens);
  Emit(c, tokens, p);
});

const bool kCombineTopKWindow = RegisterCheck([](const v1::CombineTopKWindow& op, Checker& c) {
  Size tokens = Size::Tokens(), batch = Size::Requests();
  IndexMap p = {.kind = IndexMap::Kind::kCombined, .bounded = op.bounded()};
  if (Given(op.indices())) {
    IndicesIn(c, "indices", op.indices(), tokens, p);
  } else {
    c.Decide(tokens, "tokens", op.tokens());
    p.top_k = c.InRange("top_k", op.top_k(), 0, kMaxColumns);
  }
  p.live = ValidIn(c, op.valid(), tokens);
  p.seq_lens = Int32sIn(c, "seq_lens", op.seq_lens(), batch);
  p.gather_lens = Int32sIn(c, "gather_lens", op.gather_lens(), batch);
  p.query_starts = Int32sIn(c, "query_starts", op.query_starts(), *batch + 1);
  p.ratio = RatioIn(c, std::max(op.ratio(), 1u));
  p.window = c.InRange("window", op.window(), 1, kMaxColumns);
  p.request_rows = c.InRange("request_rows", op.request_rows(), 0, INT32_MAX / std::max(*batch, 1));
  p.window_offset = c.InRange("window_offset", op.window_offset(), 0, p.request_rows);
  p.columns = kernels::RoundUp(p.top_k + p.window, kPrefillColumns);
  RowsOut(c, "indices_out", op.indices_out(), tokens, p);
  p.lengths = Int32sOut(c, "lengths_out", op.lengths_out(), tokens);
  Emit(c, tokens, p);
});

const bool kExpandPools = RegisterCheck([](const v1::ExpandPools& op, Checker& c) {
  Size tokens = Size::Tokens();
  IndexMap p = {.kind = IndexMap::Kind::kPools};
  IndicesIn(c, "pools", op.pools(), tokens, p);
  p.positions = Int64sIn(c, "positions", op.positions(), tokens);
  p.live = ValidIn(c, op.valid(), tokens);
  p.columns = kernels::RoundUp(4 * p.top_k + 3, kPrefillColumns);
  RowsOut(c, "indices_out", op.indices_out(), tokens, p);
  Emit(c, tokens, p);
});

}  // namespace
}  // namespace attnprep::runtime
