// Where a row goes, and at which position it is rotated.
#ifndef ATTNPREP_KERNELS_CUDA_PLACEMENT_CUH_
#define ATTNPREP_KERNELS_CUDA_PLACEMENT_CUH_

#include "kernels/cuda/prefetch.cuh"
#include "kernels/formats/pages.h"

namespace attnprep::kernels::cuda {

struct Placement {
  RowAddress to;     // Nowhere for a negative slot, and after a fault.
  int32_t position;  // One that the table has.

  // `p` has `pages` and `rope`. The leader counts faults.
  template <typename Params>
  ATTNPREP_DEVICE static Placement Of(const Params& p, int64_t position, int64_t slot,
                                      Pages::Bans bans, const Context& context, bool is_leader) {
    const RowAddress to = p.pages.ForWrite(slot, bans, context, is_leader);
    const bool covered = p.rope.Covers(position);
    context.CountIf(!covered & (to.values != nullptr) & is_leader, Fault::kPosition);
    return {{covered ? to.values : nullptr, to.scales},
            covered ? static_cast<int32_t>(position) : 0};
  }
};

// For an operation that normalizes a row of `width` values, rotates it and stores it.
template <typename Params>
ATTNPREP_DEVICE void PrefetchForInsert(const Params& p, int32_t t, const Floats& weight,
                                       int width) {
  if (t < p.slots.size) Prefetch(&p.slots[t]);
  if (t == 0) PrefetchFloats(weight, width);
  PrefetchAngles(p.rope, p.positions.Or(t, 0));
}

}  // namespace attnprep::kernels::cuda

#endif  // ATTNPREP_KERNELS_CUDA_PLACEMENT_CUH_
