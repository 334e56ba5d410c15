#include "runtime/ops/groups.h"
#include "runtime/ops/registry.h"

namespace attnprep::runtime {
namespace {

const bool kCompress = RegisterCheck([](const v1::Compress& op, Checker& c) {
  Size tokens = Size::Tokens();
  kernels::Compress p = {};
  if (!c.Require(op.ratio() == 4 || op.ratio() == 128, "ratio", "is %d, but must be 4 or 128",
                 op.ratio()))
    return;
  const bool overlap = op.ratio() == 4;
  p.pages = c.View("view", op.view(), Checker::kInsert,
                   (kernels::V4KvFormats{} + kernels::IndexFormats{}).kIds);
  RefuseRoundOnce(c, p.pages);
  const int width = p.pages.width, projected = overlap ? 2 * width : width;
  c.Require(width == kKvWidth || (overlap && width == kIndexWidth), "view",
            "has width %d, but must have 512, or for ratio 4 also 128", width);
  p.kv_score = c.In("kv_score", op.kv_score(), {kFp32}, {tokens, 2 * projected}).rows();
  p.ape = ApeIn(c, op.ape(), op.ratio(), projected);
  p.ape_by_member = op.ape_by_member();
  p.norm = RmsNormIn(c, op, width);
  p.rope = RopeTableIn(c, op.rope_table());
  p.kv_gain = 1 / KvScale(c, op, p.pages);
  p.groups = GroupsIn(c, op, tokens, op.ratio(), overlap, 2 * projected);
  if (*tokens > 0) c.Emit(p);
});

}  // namespace
}  // namespace attnprep::runtime
