// out[t] = slots[t] for the batch's tokens, and -1 after them
#ifndef ATTNPREP_KERNELS_OPS_DROP_PADDING_OP_H_
#define ATTNPREP_KERNELS_OPS_DROP_PADDING_OP_H_

#include "kernels/formats/pages.h"

namespace attnprep::kernels {

struct DropPadding {
  int32_t tokens;
  Int32s token_count;  // May be absent.
  Int64s slots;
  Vector<int64_t> out;

  ATTNPREP_HD int32_t items() const { return slots.size; }

  ATTNPREP_HD void Run(int32_t t, const Context& context) const {
    const int64_t slot = slots[t];
    // A later step may have more tokens than the host knew of. Then padding has to look the part.
    const bool certain = token_count.data || !context.replayed;
    const bool looks_padded = slot == 0 && slots[slots.size - 1] == 0;
    out[t] = t >= token_count.Or(0, tokens) && (certain || looks_padded) ? kNone : slot;
  }
};

namespace cpu {
void Run(const DropPadding& p, const Context& context);
}
namespace cuda {
int Launch(const DropPadding& p, const LaunchTarget& to);
}

}  // namespace attnprep::kernels

#endif  // ATTNPREP_KERNELS_OPS_DROP_PADDING_OP_H_
