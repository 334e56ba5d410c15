// Signatures of the compressors.
#include "runtime/ops/fields.h"
#include "runtime/ops/signatures.h"

namespace attnprep::runtime {
namespace {

using kernels::kIndexWidth;
using kernels::kKvWidth;

// `saved_width` is the number of values in a token's saved row.
template <typename Op>
kernels::Groups GroupsIn(Checker& c, const Op& op, Size& tokens, int ratio, bool overlap,
                         int saved_width) {
  const v1::CompressorState& state = op.state();
  kernels::Groups groups = {.tokens = *tokens, .ratio = ratio, .overlap = overlap};
  groups.positions = Int64sIn(c, "positions", op.positions(), tokens);
  groups.requests = Int32sIn(c, "token_to_request", op.token_to_request(), tokens);
  groups.slots = SlotsIn(c, "slots", op.slots(), tokens);
  groups.state = c.View("state.view", state.view(), Checker::kInsert,
                        {v1::PAGE_FORMAT_STATE, v1::PAGE_FORMAT_ONLINE_STATE}, &groups.stamps);
  if (groups.online()) {
    c.Require(ratio == 128, "state.view", "is online, which needs ratio 128 and not %d", ratio);
  } else {
    c.Require(groups.state.width == saved_width, "state.view",
              "has width %d, but this compressor saves %d values a token", groups.state.width,
              saved_width);
  }
  groups.state_slots = SlotsIn(c, "state.slots", state.slots(), tokens);
  groups.state_table = TableIn(c, "state.block_table", state.block_table(), groups.state);
  groups.rollback_tokens =
      c.InRange("state.rollback_tokens", state.rollback_tokens(), 0, kernels::kMaxRollbackTokens);
  if (state.prefix_block() != 0) {
    c.Require(state.prefix_block() % ratio == 0, "state.prefix_block",
              "is %d, which is not a multiple of the ratio, %d", state.prefix_block(), ratio);
    groups.prefix_block =
        kernels::Divisor(c.InRange("state.prefix_block", state.prefix_block(), 1, kMaxRows));
  }
  c.CountTokens(*tokens);
  return groups;
}

const float* ApeIn(Checker& c, const v1::Tensor& tensor, int ratio, int width) {
  const Bound ape = c.In("ape", tensor, {kFp32}, {ratio, width});
  c.Require(ape.strides[0] == 4 * width, "ape", "has rows %d bytes apart, but must be dense",
            ape.strides[0]);
  return reinterpret_cast<const float*>(ape.data);
}

}  // namespace

void Check(const v1::Compress& op, Checker& c) {
  Size tokens = Size::Tokens();
  kernels::Compress p = {};
  if (!c.Require(op.ratio() == 4 || op.ratio() == 128, "ratio", "is %d, but must be 4 or 128",
                 op.ratio()))
    return;
  const bool overlap = op.ratio() == 4;
  p.pages = c.View("view", op.view(), Checker::kInsert,
                   {v1::PAGE_FORMAT_KV584, v1::PAGE_FORMAT_BF16, v1::PAGE_FORMAT_FP8,
                    v1::PAGE_FORMAT_INDEX_FP8, v1::PAGE_FORMAT_INDEX_MXFP4});
  RefuseRoundOnce(c, p.pages);
  const int width = p.pages.width, projected = overlap ? 2 * width : width;
  c.Require(width == kKvWidth || (overlap && width == kIndexWidth), "view",
            "has width %d, but must have 512, or for ratio 4 also 128", width);
  p.kv_score = c.In("kv_score", op.kv_score(), {kFp32}, {tokens, 2 * projected}).rows();
  p.ape = ApeIn(c, op.ape(), op.ratio(), projected);
  p.ape_by_member = op.ape_by_member();
  p.norm = {.weight = WeightIn(c, "norm_weight", op.norm_weight(), width),
            .eps = Epsilon(c, op.eps())};
  p.rope = RopeTableIn(c, op.rope_table());
  p.kv_gain = 1 / KvScale(c, op, p.pages);
  p.groups = GroupsIn(c, op, tokens, op.ratio(), overlap, 2 * projected);
  if (*tokens > 0) c.Emit(p);
}

void Check(const v1::PoolIndexKeys& op, Checker& c) {
  constexpr int kRatio = 4;
  Size tokens = Size::Tokens();
  kernels::PoolIndexKeys p = {};
  p.k = c.In("k", op.k(), {kBf16}, {tokens, kIndexWidth}).rows();
  p.gate = c.In("gate", op.gate(), {kBf16}, {tokens, kIndexWidth}).rows();
  p.ape = ApeIn(c, op.ape(), kRatio, kIndexWidth);
  p.norm = LayerNormIn(c, op);
  p.pages = IndexView(c, op.view(), Checker::kInsert);
  RefuseRoundOnce(c, p.pages);
  p.groups = GroupsIn(c, op, tokens, kRatio, false, 2 * kIndexWidth);
  if (*tokens > 0) c.Emit(p);
}

}  // namespace attnprep::runtime
