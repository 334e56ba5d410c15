#include "kernels/cuda/launch.cuh"
#include "kernels/ops/check_chunk/op.h"

namespace attnprep::kernels::cuda {

int Launch(const CheckChunk& p, const LaunchTarget& to) {
  return LaunchTasks(to, ItemsTask<CheckChunk>(p));
}

}  // namespace attnprep::kernels::cuda
