#include <algorithm>

#include "kernels/cpu/ops.h"

namespace attnprep::kernels::cpu {

void Run(const BeginStep& p, const Context& context) {
  const BeginStep::Slot slot = p.Open();
  const BeginStep::Claim claim = p.Judge(slot, context);
  p.Record(claim, slot, p.progress().engine == p.engine, context, {});
  if (!BeginStep::Expands(claim)) return;
  for (uint32_t b = 0; b < slot.header.padded_sequences; ++b) {
    const StepRequest request = p.Request(slot, b, context, /*reporter=*/true);
    p.Clear(request, b, {});
    p.Place(slot, request, b, {});
    p.Finish(request, b, {});
  }
  p.Pad(slot, {});
  for (uint32_t item = 0; item < slot.header.copies * p.shape.views; ++item) {
    p.Copy(slot, item, context, {});
  }
}

void Run(const EndStep& p, const Context& context) {
  p.Run(context, {}, [](bool own) { return own; });
}

void Run(const DropPadding& p, const Context& context) {
  for (int32_t i = 0; i < p.items(); ++i) p.Run(i, context);
}

void Run(const CheckChunk& p, const Context& context) {
  for (int32_t i = 0; i < p.items(); ++i) p.Run(i, context);
}

void Run(const PackPages& p, const Context&) {
  for (uint64_t index = p.begin; index < p.end;) {
    const PackPages::Run& run = *p.Find(index);
    uint64_t sum = 0;
    for (; index < std::min(run.end, p.end); ++index) sum += p.Move(run, index);
    p.checksums[run.checksum] += sum;
  }
}

}  // namespace attnprep::kernels::cpu
