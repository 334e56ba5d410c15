#include "kernels/cuda/launch.cuh"
#include "kernels/ops/end_step/op.h"

namespace attnprep::kernels::cuda {
namespace {

struct EndStepTask : Task<EndStep> {
  static constexpr int kThreads = 256;

  explicit EndStepTask(const Params& params) : Task{.blocks = 1, .p = params} {}

  ATTNPREP_DEVICE void Run(const Context& context, uint32_t) const {
    p.Run(context, {threadIdx.x, kThreads}, [](bool own) { return __syncthreads_or(own) != 0; });
  }
};

}  // namespace

int Launch(const EndStep& p, const LaunchTarget& to) { return LaunchTasks(to, EndStepTask(p)); }

}  // namespace attnprep::kernels::cuda
