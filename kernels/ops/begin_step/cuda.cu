#include "kernels/cuda/launch.cuh"
#include "kernels/ops/begin_step/op.h"

namespace attnprep::kernels::cuda {
namespace {

// One block for each request that a step can have. All of them share the padding and the copies.
struct BeginStepTask : Task<BeginStep> {
  static constexpr int kThreads = 512;
  static constexpr uint32_t kLeastBlocks = 128;  // A fork copies a page of each of as many views.

  explicit BeginStepTask(const Params& params)
      : Task{.blocks = std::max(params.shape.sequences, kLeastBlocks), .p = params} {}

  ATTNPREP_DEVICE void Run(const Context& context, uint32_t block) const {
    const ThreadGroup thread_group = {threadIdx.x, kThreads};
    const BeginStep::Slot slot = p.Open();
    const BeginStep::Claim claim = p.ClaimOf(slot, context);
    const bool had_begun = p.progress().engine == p.engine;
    const bool expands = __syncthreads_and(BeginStep::Expands(claim));
    if (block == blocks - 1) p.Record(claim, slot, had_begun, context, thread_group);
    if (!expands) return;
    const bool has_request = block < slot.header.padded_sequences;
    __shared__ StepRequest started;
    if (threadIdx.x == 0) started = p.Start(slot, block, context);
    __syncthreads();
    const StepRequest request = started;
    if (has_request) p.Clear(request, block, thread_group);
    __syncthreads();
    if (has_request) p.Place(slot, request, block, thread_group);
    __syncthreads();
    if (has_request) p.Finish(request, block, thread_group);
    p.Pad(slot, {block * kThreads + threadIdx.x, blocks * kThreads});
    for (uint32_t item = block; item < slot.header.copies * p.shape.views; item += blocks) {
      p.Copy(slot, item, context, thread_group);
    }
  }
};

}  // namespace

int Launch(const BeginStep& p, const LaunchTarget& to) {
  return LaunchNotingCapture(to, BeginStepTask(p));
}

}  // namespace attnprep::kernels::cuda
