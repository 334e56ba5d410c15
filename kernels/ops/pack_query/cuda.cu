#include "kernels/ops/pack_query/task.cuh"

namespace attnprep::kernels::cuda {

int Launch(const PackQuery& p, const LaunchTarget& to) { return LaunchTasks(to, PackQueryTask(p)); }

}  // namespace attnprep::kernels::cuda
