#include "kernels/cuda/compress128.cuh"
#include "kernels/cuda/compress4.cuh"
#include "kernels/cuda/ops.cuh"
#include "kernels/cuda/pool_index_keys.cuh"

namespace attnprep::kernels::cuda {

cudaError_t Launch(const Compress& p, const Destination& to) {
  if (Compress4Task<kKvWidth>::Takes(p)) return LaunchUsualOrNot(to, Compress4Task<kKvWidth>(p));
  if (Compress4Task<kIndexWidth>::Takes(p))
    return LaunchUsualOrNot(to, Compress4Task<kIndexWidth>(p));
  if (const auto error = LaunchIfUsual(to, Compress128Task<4>(p))) return *error;
  return LaunchTasks(to, Compress128Task<1>(p));
}

cudaError_t Launch(const PoolIndexKeys& p, const Destination& to) {
  return LaunchUsualOrNot(to, PoolIndexKeysTask(p));
}

}  // namespace attnprep::kernels::cuda
