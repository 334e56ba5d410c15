#include "kernels/ops/block_window/op.h"

namespace attnprep::kernels::cpu {

void Run(const BlockWindow& p, const Context& context) {
  for (int32_t i = 0; i < p.items(); ++i) p.Run(i, context);
}

}  // namespace attnprep::kernels::cpu
