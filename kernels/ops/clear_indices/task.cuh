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
    // The columns from `first` to `end` are whole vectors of four.
    const int32_t first = Min<int32_t>(-reinterpret_cast<uintptr_t>(row) / 4 % 4, p.columns);
    const int32_t end = first + (p.columns - first) / 4 * 4, thread = threadIdx.x;
    for (int32_t column = first + 4 * thread; column < end; column += 4 * kThreads)
      Write(row + column, uint4{~0u, ~0u, ~0u, ~0u});
    WriteIf(thread < first, row + thread, kNone);
    WriteIf(end + thread < p.columns, row + end + thread, kNone);
  }
};

}  // namespace attnprep::kernels::cuda

#endif  // ATTNPREP_KERNELS_OPS_CLEAR_INDICES_TASK_CUH_
