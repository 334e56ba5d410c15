// Where a row goes that is rotated at a position.
#ifndef ATTNPREP_KERNELS_CUDA_PLACEMENT_CUH_
#define ATTNPREP_KERNELS_CUDA_PLACEMENT_CUH_

#include "kernels/cuda/prefetch.cuh"
#include "kernels/formats/pages.h"

namespace attnprep::kernels::cuda {

// As Pages::DestinationOf, but nowhere if `p.rope` lacks the position.
template <typename Params>
ATTNPREP_DEVICE Pages::Destination RotatedDestination(const Params& p, int64_t position,
                                                      int64_t slot, Pages::Bans bans) {
  const auto [to, status] = p.pages.DestinationOf(slot, bans);
  const bool covered = p.rope.Covers(position);
  return {{covered ? to.values : nullptr, to.scales},
          !covered & (to.values != nullptr) ? Failed(Fault::kPosition) : status};
}

// What an insert loads for a token beside its row.
struct InsertToken {
  int64_t position;
  int64_t slot;
  Pages::Bans bans;

  // It issues all earlier loads too.
  template <typename Params>
  ATTNPREP_DEVICE static InsertToken Load(const Params& p, int32_t t, const Context& context) {
    InsertToken token = {p.positions.Or(t, 0), p.slots.Or(t, kNone), p.pages.BansOf(context)};
    IssueLoads(token.position, token.slot, token.bans.abort, token.bans.admitted);
    return token;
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
