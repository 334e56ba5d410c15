#include "kernels/ops/share_top_k/op.h"

namespace attnprep::kernels::cpu {

void Run(const ShareTopK& p, const Context& context) {
  for (int32_t i = 0; i < p.items(); ++i) p.Run(i, context);
}

}  // namespace attnprep::kernels::cpu
