#include <cstring>

#include "kernels/ops/mask_empty_rows/op.h"

namespace attnprep::kernels::cpu {

void Run(const MaskEmptyRows& p, const Context& context) {
  for (int32_t t = 0; t < p.lengths.size; ++t) {
    context.CountIf(p.lengths[t] < 0, Fault::kLength);
    if (p.lengths[t] > 0) continue;
    for (int32_t h = 0; h < p.heads; ++h) {
      if (p.lse.data) p.lse.At<float>(t)[h] = -INFINITY;
      if (p.attention.data) std::memset(p.attention.At(t, h), 0, p.head_bytes);
    }
  }
}

}  // namespace attnprep::kernels::cpu
