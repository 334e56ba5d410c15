#include "kernels/ops/rms_norm/task.cuh"

namespace attnprep::kernels::cuda {

int Launch(const RmsNorm& p, const LaunchTarget& to) { return LaunchTasks(to, RmsNormTask(p)); }

}  // namespace attnprep::kernels::cuda
