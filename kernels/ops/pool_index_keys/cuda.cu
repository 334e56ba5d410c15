#include "kernels/ops/pool_index_keys/task.cuh"

namespace attnprep::kernels::cuda {

int Launch(const PoolIndexKeys& p, const LaunchTarget& to) {
  if (const auto error = LaunchSpecialized(to, PoolIndexKeysTask<true>(p))) return *error;
  return LaunchSpecializedOrGeneral(to, PoolIndexKeysTask<false>(p));
}

}  // namespace attnprep::kernels::cuda
