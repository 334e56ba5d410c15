#include "kernels/ops/rotate_query/task.cuh"

namespace attnprep::kernels::cuda {

int Launch(const RotateQuery& p, const LaunchTarget& to) {
  return LaunchSpecializedOrGeneral(to, RotateQueryTask(p));
}

}  // namespace attnprep::kernels::cuda
