#include "kernels/cuda/launch.cuh"
#include "kernels/fused.h"
#include "kernels/program.h"

namespace attnprep::kernels {
namespace cuda {
namespace {

// One block that does nothing, to set the flag of a program without kernels.
struct EmptyTask : Task<int> {
  ATTNPREP_DEVICE void Run(const Context&, uint32_t) const {}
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

std::vector<const void*>& AllKernels() {
  static std::vector<const void*> kernels;
  return kernels;
}

}  // namespace cuda

int LaunchOnCuda(const Program& program, const Context& context, CUstream_st* stream,
                 const CompletionFlag& flag) {
  const auto& groups = program->groups;
  const LaunchTarget to = {context, stream, flag};
  if (groups.empty() && flag.word) {
    return cuda::LaunchTasks(to, cuda::EmptyTask{{.blocks = 1}});
  }
  int error = cudaSuccess;
  for (size_t i = 0; error == cudaSuccess && i < groups.size(); ++i) {
    error = cuda::LaunchGroup(groups[i], to.Part(i == 0, i + 1 == groups.size()));
  }
  return error;
}

int LoadCudaKernels() {
  for (const void* kernel : cuda::AllKernels()) {
    cudaFuncAttributes attributes;
    if (const cudaError_t error = cudaFuncGetAttributes(&attributes, kernel)) return error;
  }
  return cudaSuccess;
}

}  // namespace attnprep::kernels
