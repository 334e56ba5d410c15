#include "kernels/cuda/launch.cuh"
#include "kernels/fused.h"
#include "kernels/program.h"

namespace attnprep::kernels {
namespace cuda {
namespace {

// One thread. Like any kernel of a program, it runs once all writes before it are visible.
struct SetFlagTask : Task<CompletionFlag> {
  static constexpr int kThreads = kWarpLanes;

  ATTNPREP_DEVICE void Run(const Context&, uint32_t) const {
    if (Lane() == 0)
      *static_cast<volatile uint32_t*>(p.word) = p.source ? __ldcg(p.source) : p.value;
  }
};

int LaunchGroup(const std::vector<Op>& group, const LaunchTarget& to) {
  std::vector<const Op*> pending;
  pending.reserve(group.size());
  for (const Op& op : group) pending.push_back(&op);
  int error = pending.size() > 1 ? LaunchFused(pending, to) : cudaSuccess;
  for (size_t i = 0; error == cudaSuccess && i < pending.size(); ++i) {
    const LaunchTarget own =
        to.Part(i == 0 && pending.size() == group.size(), i + 1 == pending.size());
    error = std::visit([&](const auto& p) { return Launch(p, own); }, *pending[i]);
  }
  return error;
}

}  // namespace

std::vector<Registered>& AllKernels() {
  static std::vector<Registered> kernels;
  return kernels;
}

}  // namespace cuda

int LaunchOnCuda(const Program& program, const Context& context, CUstream_st* stream,
                 const CompletionFlag& flag) {
  const auto& groups = program->groups;
  const LaunchTarget to = {context, stream};
  int error = cudaSuccess;
  for (size_t i = 0; error == cudaSuccess && i < groups.size(); ++i) {
    error = cuda::LaunchGroup(groups[i], to.Part(i == 0, i + 1 == groups.size() && !flag.word));
  }
  if (error != cudaSuccess || !flag.word) return error;
  return cuda::LaunchTasks(to.Part(groups.empty(), true),
                           cuda::SetFlagTask{{.blocks = 1, .p = flag}});
}

int LoadCudaKernels() {
  for (const auto [kernel, shared_bytes] : cuda::AllKernels()) {
    if (const cudaError_t error =
            cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes))
      return error;
    cudaFuncAttributes attributes;
    if (const cudaError_t error = cudaFuncGetAttributes(&attributes, kernel)) return error;
  }
  return cudaSuccess;
}

}  // namespace attnprep::kernels
