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
    const BeginStep::Claim claim = p.Judge(slot, context);
    const bool had_begun = p.progress().engine == p.engine;
    const bool expands = __syncthreads_and(BeginStep::Expands(claim));
    if (block == blocks - 1) p.Record(claim, slot, had_begun, context, team);
    if (!expands) return;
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
  static constexpr int kThreads = 256;

  explicit EndStepTask(const Params& params) : Task{.blocks = 1, .p = params} {}

  ATTNPREP_DEVICE void Run(const Context& context, uint32_t) const {
    p.Run(context, {threadIdx.x, kThreads}, [](bool own) { return __syncthreads_or(own) != 0; });
  }
};

// One thread for each item.
template <typename P>
struct ItemsTask : Task<P> {
  explicit ItemsTask(const P& params)
      : Task<P>{.blocks = static_cast<uint32_t>(CeilDiv(params.items(), kBlockThreads)),
                .p = params} {}

  ATTNPREP_DEVICE void Run(const Context& context, uint32_t block) const {
    const int32_t item = block * kBlockThreads + threadIdx.x;
    if (item < this->p.items()) this->p.Run(item, context);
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

// For the operations that act on Context::replayed. Others are spared the question to the driver.
template <typename T>
cudaError_t LaunchNotingCapture(Destination to, const T& task) {
  cudaStreamCaptureStatus capture;
  if (const cudaError_t error = cudaStreamIsCapturing(to.stream, &capture)) return error;
  to.context.replayed |= capture != cudaStreamCaptureStatusNone;
  return LaunchTasks(to, task);
}

}  // namespace

cudaError_t Launch(const DropPadding& p, const Destination& to) {
  return LaunchNotingCapture(to, ItemsTask<DropPadding>(p));
}
cudaError_t Launch(const CheckChunk& p, const Destination& to) {
  return LaunchTasks(to, ItemsTask<CheckChunk>(p));
}
cudaError_t Launch(const BeginStep& p, const Destination& to) {
  return LaunchNotingCapture(to, BeginStepTask(p));
}
cudaError_t Launch(const EndStep& p, const Destination& to) {
  return LaunchTasks(to, EndStepTask(p));
}
cudaError_t Launch(const PackPages& p, const Destination& to) {
  return LaunchTasks(to, PackPagesTask(p));
}

}  // namespace attnprep::kernels::cuda
