#include "kernels/ops/compressed_slots/op.h"

namespace attnprep::kernels::cpu {

void Run(const CompressedSlots& p, const Context& context) {
  for (int32_t t = 0; t < p.out.size; ++t) p.out[t] = p.SlotOf(t, context);
}

}  // namespace attnprep::kernels::cpu
