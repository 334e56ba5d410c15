#include "runtime/ops/groups.h"
#include "runtime/ops/registry.h"

namespace attnprep::runtime {
namespace {

const bool kCompressLatent = RegisterCheck([](const v1::CompressLatent& op, Checker& c) {
  Size tokens = Size::Tokens();
  kernels::CompressLatent p = {};
  const int ratio = c.InRange("ratio", op.ratio(), 1, 2);
  p.pages = c.View("view", op.view(), Checker::kInsert, kernels::CompressedLatentFormats::kIds);
  RefuseRoundOnce(c, p.pages);
  c.Require(p.pages.width == kKvWidth, "view", "has width %d, but must have 512", p.pages.width);
  p.kv_score = c.In("kv_score", op.kv_score(), {kFp32}, {tokens, ratio * kKvWidth}).rows();
  p.norm = RmsNormIn(c, op, kKvWidth);
  p.rope = RopeTableIn(c, op.rope_table());
  p.kv_gain = 1 / KvScale(c, op, p.pages);
  p.groups = GroupsIn(c, op, tokens, ratio, false, ratio * kKvWidth);
  p.latent_out = c.Out("latent_out", op.latent_out(), {kBf16}, {tokens, kKvWidth}).rows();
  if (*tokens > 0) c.Emit(p);
});

}  // namespace
}  // namespace attnprep::runtime
