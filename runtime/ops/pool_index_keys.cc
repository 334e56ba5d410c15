#include "runtime/ops/groups.h"
#include "runtime/ops/registry.h"

namespace attnprep::runtime {
namespace {

const bool kPoolIndexKeys = RegisterCheck([](const v1::PoolIndexKeys& op, Checker& c) {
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
});

}  // namespace
}  // namespace attnprep::runtime
