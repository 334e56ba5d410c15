#include "kernels/cuda/launch.cuh"
#include "kernels/ops/concat_keys/op.h"

namespace attnprep::kernels::cuda {

int Launch(const ConcatKeys& p, const LaunchTarget& to) {
  return LaunchTasks(to, ItemsTask<ConcatKeys>(p));
}

}  // namespace attnprep::kernels::cuda
