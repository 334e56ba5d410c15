#include "kernels/ops/end_step/op.h"

namespace attnprep::kernels::cpu {

void Run(const EndStep& p, const Context& context) {
  p.Run(context, {}, [](bool own) { return own; });
}

}  // namespace attnprep::kernels::cpu
