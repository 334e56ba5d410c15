#include "kernels/ops/mla_insert/task.cuh"

namespace attnprep::kernels::cuda {

int Launch(const MlaInsert& p, const Destination& to) {
  return LaunchUsualOrNot(to, MlaInsertTask(p));
}

}  // namespace attnprep::kernels::cuda
