#include "kernels/ops/pool_index_keys/task.cuh"

namespace attnprep::kernels::cuda {

int Launch(const PoolIndexKeys& p, const Destination& to) {
  if (const auto error = LaunchIfUsual(to, PoolIndexKeysTask<true>(p))) return *error;
  return LaunchUsualOrNot(to, PoolIndexKeysTask<false>(p));
}

}  // namespace attnprep::kernels::cuda
