#ifndef ATTNPREP_KERNELS_OPS_CLEAR_INDICES_TASK_CUH_
#define ATTNPREP_KERNELS_OPS_CLEAR_INDICES_TASK_CUH_

#include "kernels/cuda/specialized.cuh"
#include "kernels/ops/clear_indices/op.h"

namespace attnprep::kernels::cuda {

// One block for each token.
struct ClearIndicesTask : Task<ClearIndices> {
  ClearIndicesTask() = default;
  explicit ClearIndicesTask(const Params& params)
      : Task{.blocks = static_cast<uint32_t>(params.tokens), .p = params} {}

  ATTNPREP_HD void Assume(Assumptions&) {}

  ATTNPREP_DEVICE void Run(const Context&, uint32_t token) const {
    int32_t* row = p.out.At<int32_t>(token);
    const int32_t whole = p.columns / 4 * 4, thread = threadIdx.x;
    for (int32_t column = 4 * thread; column < whole; column += 4 * kThreads)
      Write(row + column, uint4{~0u, ~0u, ~0u, ~0u});
    WriteIf(whole + thread < p.columns, row + whole + thread, kNone);
  }
};

}  // namespace attnprep::kernels::cuda

#endif  // ATTNPREP_KERNELS_OPS_CLEAR_INDICES_TASK_CUH_
