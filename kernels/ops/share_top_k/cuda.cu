#include "kernels/cuda/launch.cuh"
#include "kernels/ops/share_top_k/op.h"

namespace attnprep::kernels::cuda {

int Launch(const ShareTopK& p, const LaunchTarget& to) {
  return LaunchTasks(to, ItemsTask<ShareTopK>(p));
}

}  // namespace attnprep::kernels::cuda
