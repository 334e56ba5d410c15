#include "kernels/ops/index_key_insert/task.cuh"

namespace attnprep::kernels::cuda {

int Launch(const IndexKeyInsert& p, const LaunchTarget& to) {
  // Its warps are so short that starting a small block for each four would take longer.
  if (p.slots.size > 4 * kFewTokens) {
    if (const auto error = LaunchSpecialized(to, IndexKeyInsertTask<2 * kBlockThreads>(p)))
      return *error;
  }
  return LaunchSpecializedOrGeneral(to, IndexKeyInsertTask(p));
}

}  // namespace attnprep::kernels::cuda
