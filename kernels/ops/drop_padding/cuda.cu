#include "kernels/cuda/launch.cuh"
#include "kernels/ops/drop_padding/op.h"

namespace attnprep::kernels::cuda {

int Launch(const DropPadding& p, const LaunchTarget& to) {
  return LaunchNotingCapture(to, ItemsTask<DropPadding>(p));
}

}  // namespace attnprep::kernels::cuda
