// Runs a layer's independent operations side by side in one launch.
#ifndef ATTNPREP_KERNELS_FUSED_H_
#define ATTNPREP_KERNELS_FUSED_H_

#include <vector>

#include "kernels/ops/all.h"

namespace attnprep::kernels::cuda {

// If a fused kernel takes two or more of `pending`, which are independent, launches it and removes
// them.
int LaunchFused(std::vector<const Op*>& pending, const LaunchTarget& to);

}  // namespace attnprep::kernels::cuda

#endif  // ATTNPREP_KERNELS_FUSED_H_
