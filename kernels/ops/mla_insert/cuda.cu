#include "kernels/ops/mla_insert/task.cuh"

namespace attnprep::kernels::cuda {

int Launch(const MlaInsert& p, const LaunchTarget& to) {
  return LaunchSpecializedOrGeneral(to, MlaInsertTask(p));
}

}  // namespace attnprep::kernels::cuda
