// Launches each operation with the task that suits its size.
#ifndef ATTNPREP_KERNELS_CUDA_OPS_CUH_
#define ATTNPREP_KERNELS_CUDA_OPS_CUH_

#include <vector>

#include "kernels/cuda/launch.cuh"
#include "kernels/op.h"

namespace attnprep::kernels::cuda {

cudaError_t Launch(const QNormRopeKvInsert& p, const Destination& to);
cudaError_t Launch(const RmsNorm& p, const Destination& to);
cudaError_t Launch(const MlaInsert& p, const Destination& to);
cudaError_t Launch(const RotateQuery& p, const Destination& to);
cudaError_t Launch(const PackQuery& p, const Destination& to);
cudaError_t Launch(const IndexQuery& p, const Destination& to);
cudaError_t Launch(const IndexKeyInsert& p, const Destination& to);
cudaError_t Launch(const ClearIndices& p, const Destination& to);
cudaError_t Launch(const Compress& p, const Destination& to);
cudaError_t Launch(const PoolIndexKeys& p, const Destination& to);
cudaError_t Launch(const IndexMap& p, const Destination& to);
cudaError_t Launch(const CompressedSlots& p, const Destination& to);
cudaError_t Launch(const MaskEmptyRows& p, const Destination& to);
cudaError_t Launch(const GatherKv& p, const Destination& to);
cudaError_t Launch(const GatherIndexKeys& p, const Destination& to);
cudaError_t Launch(const MoveRows& p, const Destination& to);
cudaError_t Launch(const BuildRopeTable& p, const Destination& to);
cudaError_t Launch(const DropPadding& p, const Destination& to);
cudaError_t Launch(const CheckChunk& p, const Destination& to);
cudaError_t Launch(const BeginStep& p, const Destination& to);
cudaError_t Launch(const EndStep& p, const Destination& to);
cudaError_t Launch(const PackPages& p, const Destination& to);

// If a fused kernel takes two or more of `pending`, which are independent, launches it and removes
// them. It raises the signal only if none remain.
cudaError_t LaunchFused(std::vector<const Op*>& pending, const Destination& to);

}  // namespace attnprep::kernels::cuda

#endif  // ATTNPREP_KERNELS_CUDA_OPS_CUH_
