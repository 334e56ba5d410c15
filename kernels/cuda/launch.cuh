// One kernel template runs every operation, alone or side by side with others.
//
// A task is an operation's parameters with its division into blocks. It derives from Task, sets
// `blocks` in a constructor that takes the parameters, and has a device method Run(context, block).
//
// At decode sizes a task's time is its longest chain of dependent loads, each a trip to memory. A
// warp stalls at the first use of a loaded value, so a task issues all that it can before any use
// (IssueLoads), and counts faults last.
#ifndef ATTNPREP_KERNELS_CUDA_LAUNCH_CUH_
#define ATTNPREP_KERNELS_CUDA_LAUNCH_CUH_

#include <algorithm>
#include <vector>

#include "kernels/common/arguments.h"
#include "kernels/common/context.h"
#include "kernels/cuda/warp.cuh"

namespace attnprep::kernels::cuda {

// Up to this many tokens a launch is bound by its chains of dependent loads, and not by bandwidth.
inline constexpr int32_t kFewTokens = 256;

template <typename P>
struct Task {
  using Params = P;
  static constexpr int kThreads = kBlockThreads;
  static constexpr int kRegisters = 64;            // At most, for each thread.
  static constexpr int kSpecializedRegisters = 0;  // The same when specialized, if it differs.
  static constexpr int kSharedBytes = 0;           // For DynamicShared.

  // Whether this task is the one for `p`, where an operation has several.
  static bool Takes(const P&) { return true; }

  // For few tokens, each has a warp of its own that brings into L2 what the task will read for it.
  // With no data in its registers and nothing to check, it gets to the chain's last link first.
  ATTNPREP_DEVICE void PrefetchFor(int32_t /*token*/) const {}

  uint32_t blocks = 0;
  uint32_t prefetch_warps = 0;
  uint32_t cluster = 1;  // A task with clusters must come first in its launch.
  P p = {};
};

// For more than the 48 KB that a kernel can declare.
template <typename T>
ATTNPREP_DEVICE T& DynamicShared() {
  extern __shared__ uint4 dynamic_shared[];
  // Or its address is worked out again and again, from a slow special register.
  const uint32_t address = PinInRegister<uint32_t>(__cvta_generic_to_shared(dynamic_shared));
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

inline uint32_t PrefetchWarps(int32_t tokens) { return tokens <= kFewTokens ? tokens : 0; }
inline uint32_t BlocksOfWarps(int64_t warps, int threads = kBlockThreads) {
  return CeilDiv(warps, threads / kWarpLanes);
}

// What every block reads first, so it lies in one line of the constant cache.
template <int kTasks>
struct Header {
  Context context;
  bool first;
  bool last;
  uint32_t prefetch_blocks;  // They come first.
  uint32_t blocks[kTasks];
};

template <typename T>
struct Holder {
  T task;
};

// A kernel's one argument.
template <typename... Tasks>
struct Arguments : Header<sizeof...(Tasks)>, Holder<Tasks>... {
  static constexpr int kThreads = std::max({Tasks::kThreads...});
  static constexpr int kBlocksPerSm = 65536 / (std::max({Tasks::kRegisters...}) * kThreads);
  static constexpr int kSharedBytes = std::max({Tasks::kSharedBytes...});
  static_assert(((Tasks::kThreads == kThreads) && ...));

  ATTNPREP_DEVICE void Prefetch(uint32_t warp) const {
    (void)(Offer(Get<Tasks>().prefetch_warps, warp, [&] { Get<Tasks>().PrefetchFor(warp); }) ||
           ...);
  }
  ATTNPREP_DEVICE void Run(uint32_t block) const {
    int task = 0;
    (void)(Offer(this->blocks[task++], block, [&] { Get<Tasks>().Run(this->context, block); }) ||
           ...);
  }

  static constexpr bool kConcludes = (Concludes<typename Tasks::Params> || ...);
  ATTNPREP_DEVICE void Conclude() const { (kernels::Conclude(Get<Tasks>().p, this->context), ...); }

 private:
  template <typename T>
  ATTNPREP_DEVICE const T& Get() const {
    return static_cast<const Holder<T>*>(this)->task;
  }

  // Calls `take` if `index` is one of the next `count`. Otherwise makes it relative to those after.
  template <typename Take>
  ATTNPREP_DEVICE static bool Offer(uint32_t count, uint32_t& index, Take take) {
    if (index >= count) {
      index -= count;
      return false;
    }
    take();
    return true;
  }
};

template <typename A>
__global__ void __launch_bounds__(A::kThreads, A::kBlocksPerSm)
    Kernel(const __grid_constant__ A arguments) {
  if (!arguments.first) cudaGridDependencySynchronize();
  if (!arguments.last) cudaTriggerProgrammaticLaunchCompletion();
  if (blockIdx.x >= arguments.prefetch_blocks) [[likely]] {
    return arguments.Run(blockIdx.x - arguments.prefetch_blocks);
  }
  arguments.Prefetch(blockIdx.x * (A::kThreads / kWarpLanes) + UniformWarp());
  if (A::kConcludes && (blockIdx.x | threadIdx.x) == 0) arguments.Conclude();
}

struct Registered {
  const void* kernel;
  int shared_bytes;
};
// Every instance of Kernel in the program.
std::vector<Registered>& AllKernels();

template <typename A>
inline const bool kRegistered =
    (AllKernels().push_back({reinterpret_cast<const void*>(Kernel<A>), A::kSharedBytes}), true);

// Blocks are dealt to the tasks in order, so the longest chain of dependent loads should be first.
//
// Only a program's own launches overlap. An engine's kernel before it seldom lets a dependent
// launch start early, and one that is not let in costs more than an ordinary one. An engine's
// kernel after it may read before its own wait.
template <typename... Tasks>
cudaError_t LaunchTasks(const LaunchTarget& to, const Tasks&... tasks) {
  using A = Arguments<Tasks...>;
  (void)kRegistered<A>;
  const uint32_t cluster = std::max({tasks.cluster...});
  const uint32_t prefetch_warps = std::max<uint32_t>((tasks.prefetch_warps + ...), A::kConcludes);
  const uint32_t prefetch_blocks = RoundUp(BlocksOfWarps(prefetch_warps, A::kThreads), cluster);
  const uint32_t blocks = prefetch_blocks + (tasks.blocks + ...);
  cudaLaunchAttribute attributes[2] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                       {cudaLaunchAttributeClusterDimension}};
  attributes[0].val.programmaticStreamSerializationAllowed = !to.first;
  attributes[1].val.clusterDim = {cluster, 1, 1};
  const cudaLaunchConfig_t config = {.gridDim = static_cast<uint32_t>(RoundUp(blocks, cluster)),
                                     .blockDim = A::kThreads,
                                     .dynamicSmemBytes = A::kSharedBytes,
                                     .stream = to.stream,
                                     .attrs = attributes,
                                     .numAttrs = cluster > 1 ? 2u : 1u};
  return cudaLaunchKernelEx(
      &config, Kernel<A>,
      A{{to.context, to.first, to.last, prefetch_blocks, {tasks.blocks...}}, {tasks}...});
}

// For the operations that act on Context::replayed. Others are spared the question to the driver.
template <typename T>
cudaError_t LaunchNotingCapture(LaunchTarget to, const T& task) {
  cudaStreamCaptureStatus capture;
  if (const cudaError_t error = cudaStreamIsCapturing(to.stream, &capture)) return error;
  to.context.replayed |= capture != cudaStreamCaptureStatusNone;
  return LaunchTasks(to, task);
}

// One thread for each item, of parameters that have items() and Run(item, context).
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

}  // namespace attnprep::kernels::cuda

#endif  // ATTNPREP_KERNELS_CUDA_LAUNCH_CUH_
