#include "kernels/cuda/launch.cuh"
#include "kernels/ops/merge_top_k/op.h"

namespace attnprep::kernels::cuda {

int Launch(const MergeTopK& p, const LaunchTarget& to) {
  return LaunchTasks(to, ItemsTask<MergeTopK>(p));
}

}  // namespace attnprep::kernels::cuda
