// out[t] = the slot of its request's row positions[t] / ratio if the token ends a group, or else -1
#ifndef ATTNPREP_KERNELS_OPS_COMPRESSED_SLOTS_OP_H_
#define ATTNPREP_KERNELS_OPS_COMPRESSED_SLOTS_OP_H_

#include "kernels/formats/pages.h"

namespace attnprep::kernels {

struct CompressedSlots {
  Divisor ratio;
  Int64s positions;
  Int32s requests;
  Liveness live;
  BlockTable table;
  Vector<int64_t> out;

  ATTNPREP_HD int32_t SlotOf(int32_t t, const Context& context) const {
    const int64_t position = positions[t];
    const int32_t request = requests[t];
    const bool counts = live(t) & !context.Aborted();
    const bool ends_group = IsPosition(position) & (ratio.Remainder(position + 1) == 0);
    const int32_t slot = table.Find(request, ratio.Quotient(position), counts & ends_group);
    CountIfFailed(counts & !IsPosition(position) ? Failed(Fault::kPosition) : slot, context);
    return slot < 0 ? kNone : slot;
  }
};

namespace cpu {
void Run(const CompressedSlots& p, const Context& context);
}
namespace cuda {
int Launch(const CompressedSlots& p, const LaunchTarget& to);
}

}  // namespace attnprep::kernels

#endif  // ATTNPREP_KERNELS_OPS_COMPRESSED_SLOTS_OP_H_
