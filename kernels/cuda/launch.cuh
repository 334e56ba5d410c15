// One kernel template runs every operation, alone or side by side with others.
//
// A task is an operation's parameters with its division into blocks. It derives from Task, sets
// `blocks` in a constructor that takes the parameters, and has a device method Run(context, block).
#ifndef ATTNPREP_KERNELS_CUDA_LAUNCH_CUH_
#define ATTNPREP_KERNELS_CUDA_LAUNCH_CUH_

#include <algorithm>
#include <vector>

#include "kernels/arguments.h"
#include "kernels/context.h"
#include "kernels/cuda/prefetch.cuh"

namespace attnprep::kernels::cuda {

// Up to this many tokens a launch is bound by its chains of dependent loads, and not by bandwidth.
inline constexpr int32_t kFewTokens = 256;

// Blocks may start while the kernel before is still running, which hides the launch. This waits for
// its results, and then lets the next kernel start likewise. Nothing is written before it, and
// what is read may be out of date.
ATTNPREP_DEVICE void AwaitEarlierKernels() {
  asm volatile("griddepcontrol.wait;" : : : "memory");
  asm volatile("griddepcontrol.launch_dependents;");
}

// The same, with `ready` worked out first. Left alone, the compiler moves that behind the wait,
// where every instruction adds to the time.
template <typename... Ready>
ATTNPREP_DEVICE void AwaitEarlierKernels(Ready&... ready) {
  Keep((Fixed(ready) ^ ...));
  AwaitEarlierKernels();
}

template <typename P>
struct Task {
  using Params = P;
  static constexpr int kThreads = kBlockThreads;
  static constexpr int kRegisters = 64;      // At most, for each thread.
  static constexpr int kUsualRegisters = 0;  // The same for the usual form, if it differs.

  // Whether Run calls AwaitEarlierKernels, after working out its addresses.
  static constexpr bool kAwaitsItself = false;

  // Whether the usual form's Run (see usual.cuh) gets an EagerContext (see ahead.cuh).
  static constexpr bool kWorksAhead = false;
  // Whether the next kernel may start as soon as this one has, which gives it longer to work ahead.
  // Its own wait still covers all earlier kernels, since no thread of this one ends without
  // waiting.
  static constexpr bool kStartsNextEarly = false;

  // Whether this task is the one for `p`, where an operation has several.
  static bool Takes(const P&) { return true; }

  // A scout is a warp that may run while the kernel before still does. It follows a token's chain
  // of loads (position to angles, request to page to state) and brings the lines into L2. What it
  // reads may be out of date, so it only prefetches, and reads with Peek.
  ATTNPREP_DEVICE void Scout(int32_t /*token*/) const {}

  uint32_t blocks = 0;
  uint32_t scouts = 0;
  uint32_t cluster = 1;  // A task with clusters must come first in its launch.
  P p = {};
};

inline uint32_t ScoutsFor(int32_t tokens) { return tokens <= kFewTokens ? tokens : 0; }
inline uint32_t BlocksOfWarps(int64_t warps, int threads = kBlockThreads) {
  return CeilDiv(warps, threads / kWarpLanes);
}

struct Destination {
  Context context;
  Signal signal;
  cudaStream_t stream;
};

ATTNPREP_DEVICE void Raise(const Signal& signal) {
  __syncthreads();
  if (threadIdx.x != 0) return;
  const uint32_t value = signal.source ? __ldcg(signal.source) : signal.value;
  __threadfence();
  if (atomicInc(signal.blocks_done, gridDim.x - 1) != gridDim.x - 1) return;
  __threadfence();
  *static_cast<volatile uint32_t*>(signal.word) = value;
}

template <typename T>
struct Holder {
  T task;
};

// A kernel's one argument.
template <typename... Tasks>
struct Arguments : Holder<Tasks>... {
  static constexpr int kThreads = std::max({Tasks::kThreads...});
  static constexpr int kBlocksPerSm = 65536 / (std::max({Tasks::kRegisters...}) * kThreads);
  static constexpr bool kStartsNextEarly = (Tasks::kStartsNextEarly || ...);
  static_assert(((Tasks::kThreads == kThreads) && ...));

  Context context;
  Signal signal;
  uint32_t scout_blocks;  // They come first.

  ATTNPREP_DEVICE void Scout(uint32_t warp) const {
    (void)(Offer(Get<Tasks>().scouts, warp, [&] { Get<Tasks>().Scout(warp); }) || ...);
  }
  ATTNPREP_DEVICE void Run(uint32_t block) const {
    (void)(Offer(Get<Tasks>().blocks, block, [&] { Run(Get<Tasks>(), block); }) || ...);
  }

  static constexpr bool kConcludes = (Concludes<typename Tasks::Params> || ...);
  ATTNPREP_DEVICE void Conclude() const { (kernels::Conclude(Get<Tasks>().p, context), ...); }

  // Reads a word of every line, so that the constant cache's misses overlap and are over early.
  ATTNPREP_DEVICE void Touch() const {
    uint32_t mixed = 0;
#pragma unroll
    for (size_t i = 0; i < sizeof(*this) / 4; i += 16)
      mixed ^= reinterpret_cast<const uint32_t*>(this)[i];
    Keep(mixed);
  }

 private:
  template <typename T>
  ATTNPREP_DEVICE const T& Get() const {
    return static_cast<const Holder<T>*>(this)->task;
  }

  template <typename T>
  ATTNPREP_DEVICE void Run(const T& task, uint32_t block) const {
    if (!T::kAwaitsItself) AwaitEarlierKernels();
    task.Run(context, block);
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
  if (A::kStartsNextEarly) asm volatile("griddepcontrol.launch_dependents;");
  if (blockIdx.x < arguments.scout_blocks) {
    arguments.Scout(blockIdx.x * (A::kThreads / kWarpLanes) + UniformWarp());
  } else {
    if (arguments.scout_blocks > 0) arguments.Touch();
    arguments.Run(blockIdx.x - arguments.scout_blocks);
  }
  AwaitEarlierKernels();  // For threads without work.
  // With few tokens the first block is a scout, which has nothing else left to do.
  if (A::kConcludes && (blockIdx.x | threadIdx.x) == 0) arguments.Conclude();
  if (arguments.signal.word) Raise(arguments.signal);
}

// Every instance of Kernel in the program.
std::vector<const void*>& AllKernels();

template <typename A>
inline const bool kRegistered =
    (AllKernels().push_back(reinterpret_cast<const void*>(Kernel<A>)), true);

// Blocks are dealt to the tasks in order, so the longest chain of dependent loads should be first.
template <typename... Tasks>
cudaError_t LaunchTasks(const Destination& to, const Tasks&... tasks) {
  using A = Arguments<Tasks...>;
  (void)kRegistered<A>;

  const uint32_t cluster = std::max({tasks.cluster...});
  const uint32_t scout_blocks =
      RoundUp(CeilDiv((tasks.scouts + ...), A::kThreads / kWarpLanes), cluster);
  cudaLaunchAttribute attributes[2] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                       {cudaLaunchAttributeClusterDimension}};
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].val.clusterDim = {cluster, 1, 1};
  const cudaLaunchConfig_t config = {
      .gridDim = static_cast<uint32_t>(scout_blocks + RoundUp((tasks.blocks + ...), cluster)),
      .blockDim = A::kThreads,
      .stream = to.stream,
      .attrs = attributes,
      .numAttrs = cluster > 1 ? 2u : 1u};
  return cudaLaunchKernelEx(&config, Kernel<A>, A{{tasks}..., to.context, to.signal, scout_blocks});
}

}  // namespace attnprep::kernels::cuda

#endif  // ATTNPREP_KERNELS_CUDA_LAUNCH_CUH_
