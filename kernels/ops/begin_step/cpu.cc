#include "kernels/ops/begin_step/op.h"

namespace attnprep::kernels::cpu {

void Run(const BeginStep& p, const Context& context) {
  const BeginStep::Slot slot = p.Open();
  const BeginStep::Claim claim = p.ClaimOf(slot, context);
  p.Record(claim, slot, p.progress().engine == p.engine, context, {});
  if (!BeginStep::Expands(claim)) return;
  for (uint32_t b = 0; b < slot.header.padded_sequences; ++b) {
    const StepRequest request = p.Start(slot, b, context);
    p.Clear(request, b, {});
    p.Place(slot, request, b, {});
    p.Finish(request, b, {});
  }
  p.Pad(slot, {});
  for (uint32_t item = 0; item < slot.header.copies * p.shape.views; ++item) {
    p.Copy(slot, item, context, {});
  }
}

}  // namespace attnprep::kernels::cpu
