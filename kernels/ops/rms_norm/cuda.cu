#include "kernels/ops/rms_norm/task.cuh"

namespace attnprep::kernels::cuda {

int Launch(const RmsNorm& p, const LaunchTarget& to) {
  return LaunchSpecializedOrGeneral(to, RmsNormTask(p));
}

}  // namespace attnprep::kernels::cuda
