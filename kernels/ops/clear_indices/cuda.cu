#include "kernels/ops/clear_indices/task.cuh"

namespace attnprep::kernels::cuda {

int Launch(const ClearIndices& p, const LaunchTarget& to) {
  return LaunchTasks(to, ClearIndicesTask(p));
}

}  // namespace attnprep::kernels::cuda
