#include "kernels/cuda/launch.cuh"
#include "kernels/ops/block_window/op.h"

namespace attnprep::kernels::cuda {

int Launch(const BlockWindow& p, const LaunchTarget& to) {
  return LaunchTasks(to, ItemsTask<BlockWindow>(p));
}

}  // namespace attnprep::kernels::cuda
