#include <algorithm>

#include "kernels/cuda/ops.cuh"

namespace attnprep::kernels::cuda {
namespace {

// One block for each request that a step can have. All of them share the padding and the copies.
struct BeginStepTask : Task<BeginStep> {
  static constexpr int kThreads = 512;
  static constexpr uint32_t kLeastBlocks = 128;  // A fork copies a page of each of as many views.

  explicit BeginStepTask(const Params& params)
      : Task{.blocks = std::max(params.shape.sequences, kLeastBlocks), .p = params} {}

  ATTNPREP_DEVICE void Run(const Context& context, uint32_t block) const {
    const Team team = {threadIdx.x, kThreads};
    const BeginStep::Slot slot = p.Open();
    const bool has_request = block < slot.header.padded_sequences;
    const StepRequest request = p.Request(slot, block, context, threadIdx.x == 0);
    if (has_request) p.Clear(request, block, team);
    __syncthreads();
    if (has_request) p.Place(slot, request, block, team);
    __syncthreads();
    if (has_request) p.Finish(request, block, team);
    p.Pad(slot, {block * kThreads + threadIdx.x, blocks * kThreads});
    for (uint32_t item = block; item < slot.header.copies * p.shape.views; item += blocks) {
      p.Copy(slot, item, context, team);
    }
  }
};

struct EndStepTask : Task<EndStep> {
  static constexpr int kThreads = kWarpLanes;

  explicit EndStepTask(const Params& params) : Task{.blocks = 1, .p = params} {}

  ATTNPREP_DEVICE void Run(const Context& context, uint32_t) const {
    if (threadIdx.x == 0) p.Run(context);
  }
};

// A block moves a tile of the payload, with neighbouring threads on neighbouring vectors.
struct PackPagesTask : Task<PackPages> {
  static constexpr int kThreads = 256;
  static constexpr int kTile = 8 * kThreads;

  explicit PackPagesTask(const Params& params)
      : Task{.blocks = static_cast<uint32_t>(CeilDiv(params.end - params.begin, kTile)),
             .p = params} {}

  ATTNPREP_DEVICE void Add(uint32_t checksum, uint64_t sum) const {
    atomicAdd(reinterpret_cast<unsigned long long*>(p.checksums + checksum), sum);
  }

  ATTNPREP_DEVICE void Run(const Context&, uint32_t block) const {
    const uint64_t begin = p.begin + uint64_t{block} * kTile;
    const uint64_t end = Min<uint64_t>(p.end, begin + kTile);
    for (const PackPages::Run* next = p.Find(begin);; ++next) {
      const PackPages::Run run = *next;
      uint64_t sum = 0;
      for (uint64_t index = (run.begin > begin ? run.begin : begin) + threadIdx.x;
           index < Min(run.end, end); index += kThreads) {
        sum += p.Move(run, index);
      }
      for (int i = 1; i < kWarpLanes; i *= 2) sum += __shfl_xor_sync(kAllLanes, sum, i);
      if (Lane() == 0) Add(run.checksum, sum);
      if (run.end >= end) return;
    }
  }
};

}  // namespace

cudaError_t Launch(const BeginStep& p, const Destination& to) {
  return LaunchTasks(to, BeginStepTask(p));
}
cudaError_t Launch(const EndStep& p, const Destination& to) {
  return LaunchTasks(to, EndStepTask(p));
}
cudaError_t Launch(const PackPages& p, const Destination& to) {
  return LaunchTasks(to, PackPagesTask(p));
}

}  // namespace attnprep::kernels::cuda
