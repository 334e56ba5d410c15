#include <cstring>

#include "kernels/ops/compress/cpu_pool.h"
#include "kernels/ops/compress_latent/op.h"

namespace attnprep::kernels::cpu {
namespace {

void EmitLatent(const CompressLatent& p, int32_t t, const Context& context) {
  const auto [to, earlier, position] = p.WorkOf(t, context);
  Row row(kKvWidth);
  if (!to.values) return row.Store(p.latent_out.At(t));
  const float* own = p.kv_score.At<float>(t);
  for (int d = 0; d < kKvWidth; ++d) {
    row[d] = earlier ? CompressLatent::Pooled(earlier[d], earlier[kKvWidth + d], own[d],
                                              own[kKvWidth + d])
                     : own[d];
  }
  const bool finite = row.RmsNorm(p.norm.eps, p.norm.weight);
  row.Round();
  CheckFinite(finite && row.Finite(), context);
  row.Store(p.latent_out.At(t));
  row.Rotate(p.rope, position);
  Encoding encoding = p.pages.encoding;
  encoding.round_once = true;
  if (encoding.format == Fp8Rows::kId) row.Round();
  row.Multiply(p.kv_gain);
  row.StoreKv(encoding, to);
}

}  // namespace

void Run(const CompressLatent& p, const Context& context) {
  const Groups& groups = p.groups;
  for (int32_t t = 0; t < groups.tokens; ++t) {
    EmitLatent(p, t, context);
    float* state = groups.ratio > 1 ? StateOf(groups, groups.At(t), context) : nullptr;
    if (!state) continue;
    std::memcpy(state, p.kv_score.At(t), groups.state.row.values);
    Stamp(groups, groups.At(t), state);
  }
}

}  // namespace attnprep::kernels::cpu
