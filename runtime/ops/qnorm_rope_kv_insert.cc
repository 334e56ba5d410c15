#include "runtime/ops/fields.h"
#include "runtime/ops/registry.h"

namespace attnprep::runtime {
namespace {

const bool kQNormRopeKvInsert = RegisterCheck([](const v1::QNormRopeKvInsert& op, Checker& c) {
  Size tokens = Size::Tokens(), heads = Size::Heads();
  kernels::QNormRopeKvInsert p = {};
  const bool has_q = Given(op.q()), has_kv = Given(op.kv());
  c.Require(has_q || has_kv, "q", "is missing, and so is kv");
  const Bound q = has_q ? c.In("q", op.q(), {kBf16, kFp16}, {tokens, heads, kKvWidth}) : Bound{};
  v1::DataType dtype = q.dtype;
  if (has_kv) {
    const Bound kv = has_q ? c.In("kv", op.kv(), {dtype}, {tokens, kKvWidth})
                           : c.In("kv", op.kv(), {kBf16, kFp16}, {tokens, kKvWidth});
    dtype = kv.dtype;
    p.kv = kv.rows();
    p.slots = SlotsIn(c, "slots", op.slots(), tokens);
    if (Given(op.kv_norm_weight())) {
      p.kv_norm_weight = WeightIn(c, "kv_norm_weight", op.kv_norm_weight(), kKvWidth);
    }
  }
  if (has_kv || op.has_view()) {
    p.pages = c.View("view", op.view(), has_kv ? Checker::kInsert : Checker::kGeometry,
                     kernels::WindowFormats::kIds);
    c.Require(p.pages.width == kKvWidth, "view", "has width %d, but must have 512", p.pages.width);
    RefuseRoundOnce(c, p.pages);
    c.Require(!has_kv || dtype == kBf16 || p.pages.encoding.format != kernels::Bf16Rows::kId, "kv",
              "has dtype float16, but the rows of a PAGE_FORMAT_BF16 view are read as bfloat16");
  }
  RopeIn(c, op, Given(op.rope_table()) || Given(op.positions()), tokens, p);
  p.skip_q_norm = op.skip_q_norm();
  if ((has_q && !p.skip_q_norm) || p.kv_norm_weight.data) p.eps = Epsilon(c, op.eps());
  p.kv_gain = 1 / KvScale(c, op, p.pages);
  p.q_gain = ScaleOr1(c, "q_scale_inv", op.has_q_scale_inv(), op.q_scale_inv());
  c.Require(p.q_gain == 1 || p.fp8(), "q_scale_inv",
            "is %g, but the query is FP8 only beside a PAGE_FORMAT_FP8 view", p.q_gain);
  if (has_q) {
    p.q = q.rows();
    p.padded_heads = PaddedHeads(c, op.padded_heads(), heads);
    p.q_out = c.Out("q_out", op.q_out(), {p.fp8() ? kFp8 : dtype},
                    {tokens, p.padded_heads, kKvWidth}, Checker::kVectors, &q)
                  .rows();
  }
  p.has_valid = Given(op.valid());
  c.Require(!has_kv || !p.has_valid, "valid", "is given, but with kv the slots tell padding");
  p.valid = ValidIn(c, op.valid(), tokens);
  p.has_kv = has_kv;
  p.tokens = *tokens;
  p.heads = *heads;
  p.half = dtype == kFp16 ? kernels::Half::kFp16 : kernels::Half::kBf16;
  c.CountTokens(*tokens);
  if (p.q_out.data || p.slots.size > 0) c.Emit(p);
});

}  // namespace
}  // namespace attnprep::runtime
