#include "runtime/ops/fields.h"
#include "runtime/ops/registry.h"

namespace attnprep::runtime {
namespace {

const bool kMlaInsert = RegisterCheck([](const v1::MlaInsert& op, Checker& c) {
  Size tokens = Size::Tokens();
  kernels::MlaInsert p = {};
  p.latent = c.In("latent", op.latent(), {kBf16}, {tokens, kKvWidth}).rows();
  const bool rotary = HasRotaryPart(op.k_rope());
  if (rotary) p.k_rope = c.In("k_rope", op.k_rope(), {kBf16}, {tokens, kRopeWidth}).rows();
  p.slots = SlotsIn(c, "slots", op.slots(), tokens);
  p.pages = c.View("view", op.view(), Checker::kInsert, kernels::LatentFormats::kIds);
  // A format with no narrower form gets zeros for a missing rotary part.
  const FormatTraits format = TraitsOf(p.pages.encoding.format);
  const int width = kKvWidth + (rotary ? kRopeWidth : 0);
  c.Require(p.pages.width == width || (p.pages.width > width && format.widths.size() == 1), "view",
            "has width %d, but latent and k_rope have %d", p.pages.width, width);
  p.kv_scale = format.view_scale ? KvScale(c, op, p.pages) : 1;
  if (Given(op.norm_weight())) p.norm = RmsNormIn(c, op, kKvWidth);
  c.Require(rotary || !Given(op.rope_table()), "rope_table",
            "is given, but there is no k_rope to rotate");
  RopeIn(c, op, Given(op.rope_table()), tokens, p);
  if (Given(op.latent_out())) {
    p.latent_out = c.Out("latent_out", op.latent_out(), {kBf16}, {tokens, kKvWidth}).rows();
  }
  if (Given(op.k_rope_out())) {
    c.Require(rotary, "k_rope_out", "is given, but there is no k_rope");
    p.k_rope_out = c.Out("k_rope_out", op.k_rope_out(), {kBf16}, {tokens, kRopeWidth}).rows();
  }
  p.tokens = p.latent_out.data || p.k_rope_out.data ? *tokens : p.slots.size;
  c.CountTokens(*tokens);
  if (p.tokens > 0) c.Emit(p);
});

}  // namespace
}  // namespace attnprep::runtime
