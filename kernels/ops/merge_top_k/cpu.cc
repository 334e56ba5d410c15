#include "kernels/ops/merge_top_k/op.h"

namespace attnprep::kernels::cpu {

void Run(const MergeTopK& p, const Context& context) {
  for (int32_t i = 0; i < p.items(); ++i) p.Run(i, context);
}

}  // namespace attnprep::kernels::cpu
