#include "bench/kernels/measure.h"

#include <algorithm>
#include <memory>

#include "absl/status/status_macros.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "bench/kernels/cases.h"
#include "bench/kernels/helpers.h"

namespace attnprep::bench {
namespace {

constexpr uint64_t kMemoryBytes = uint64_t{12} << 30;
constexpr uint64_t kSweepBytes = 256 << 20;  // Four times the L2 of an H200.
constexpr uint64_t kWeightsBytes = kSweepBytes;
// A graph holds one launch for each set of inputs: as many as fit these.
constexpr size_t kMaxSets = 128;
constexpr uint64_t kSetsBytes = uint64_t{4} << 30;
constexpr int kReplays = 9;

struct Neighbour {
  const char* figure;
  uint64_t weight_bytes;
};
// An add over 32 x 4,096, a product with 1,024 x 2,048, and V4-Flash's query projection in bf16.
constexpr Neighbour kNeighbours[] = {
    {"behind_add_us", 256 << 10}, {"behind_small_us", 4 << 20}, {"behind_projection_us", 64 << 20}};

template <typename Handle, auto kDestroy>
using Owned =
    std::unique_ptr<std::remove_pointer_t<Handle>, decltype([](Handle h) { kDestroy(h); })>;

absl::Status Cuda(int code) {
  if (code == cudaSuccess) return absl::OkStatus();
  return absl::InternalError(cudaGetErrorString(static_cast<cudaError_t>(code)));
}

class Timer {
 public:
  absl::Status Open() {
    void* memory = nullptr;
    ABSL_RETURN_IF_ERROR(Cuda(cudaMalloc(&memory, kMemoryBytes))) << "allocating 12 GiB";
    memory_.reset(memory);
    cudaStream_t stream = nullptr;
    ABSL_RETURN_IF_ERROR(Cuda(cudaStreamCreate(&stream)));
    stream_.reset(stream);
    for (auto& owned : events_) {
      cudaEvent_t event = nullptr;
      ABSL_RETURN_IF_ERROR(Cuda(cudaEventCreate(&event)));
      owned.reset(event);
    }
    return Cuda(kernels::LoadCudaKernels());
  }

  std::span<std::byte> memory() const {
    return std::span(static_cast<std::byte*>(memory_.get()), kMemoryBytes)
        .subspan(kSweepBytes + kWeightsBytes);
  }

  // Neighbouring sets get different ones.
  std::span<const std::byte> Weights(size_t set, uint64_t bytes) const {
    return {static_cast<std::byte*>(memory_.get()) + set * bytes % kWeightsBytes + kSweepBytes,
            bytes};
  }

  // The median microseconds of a launch, over replays of a graph of `launch(0)` to
  // `launch(sets - 1)`. L2 is swept before each replay, so every input comes from memory.
  absl::StatusOr<double> Time(size_t sets, const std::function<int(size_t, cudaStream_t)>& launch) {
    cudaStream_t stream = stream_.get();
    ABSL_RETURN_IF_ERROR(Cuda(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal)));
    absl::Status launched;
    for (size_t i = 0; i < sets; ++i) launched.Update(Cuda(launch(i, stream)));
    cudaGraph_t graph = nullptr;
    launched.Update(Cuda(cudaStreamEndCapture(stream, &graph)));
    const Owned<cudaGraph_t, cudaGraphDestroy> owned_graph(graph);
    ABSL_RETURN_IF_ERROR(launched);
    cudaGraphExec_t executable = nullptr;
    ABSL_RETURN_IF_ERROR(Cuda(cudaGraphInstantiate(&executable, graph)));
    const Owned<cudaGraphExec_t, cudaGraphExecDestroy> owned_executable(executable);

    std::array<float, kReplays> milliseconds = {};
    for (float& time : milliseconds) {
      // Repeats hide the time that the host takes to launch the graph.
      for (int i = 0; i < 8; ++i) Sweep(memory_.get(), kSweepBytes, stream);
      cudaEventRecord(events_[0].get(), stream);
      cudaGraphLaunch(executable, stream);
      cudaEventRecord(events_[1].get(), stream);
      ABSL_RETURN_IF_ERROR(Cuda(cudaStreamSynchronize(stream)));
      cudaEventElapsedTime(&time, events_[0].get(), events_[1].get());
      ABSL_RETURN_IF_ERROR(Cuda(cudaGetLastError()));
    }
    std::ranges::sort(milliseconds);
    return 1000.0 * milliseconds[kReplays / 2] / sets;
  }

 private:
  Owned<void*, cudaFree> memory_;
  Owned<cudaStream_t, cudaStreamDestroy> stream_;
  Owned<cudaEvent_t, cudaEventDestroy> events_[2];
};

// The copy reads half of `bytes` and writes the other half.
absl::StatusOr<double> TimeCopy(Timer& timer, size_t sets, int64_t bytes) {
  const int64_t half = bytes / 2, room = (half + 511) / 512 * 512;
  std::byte* memory = timer.memory().data();
  FillNormalBf16(memory, 2 * room * sets, nullptr);
  double best = INFINITY;
  for (int variant = 0; variant < kCopyVariants; ++variant) {
    ABSL_ASSIGN_OR_RETURN(const double time, timer.Time(sets, [&](size_t i, cudaStream_t stream) {
      Copy(variant, memory + (2 * i + 1) * room, memory + 2 * i * room, half, stream);
      return cudaGetLastError();
    }));
    best = std::min(best, time);
  }
  return best;
}

// A kernel that drops bad input does less work, so its time would not count.
absl::Status CheckNothingDropped(const kernels::Context& context) {
  kernels::Counters counters;
  ABSL_RETURN_IF_ERROR(
      Cuda(cudaMemcpy(&counters, context.counters, sizeof counters, cudaMemcpyDeviceToHost)));
  for (int i = 0; i < static_cast<int>(kernels::Fault::kNonFinite); ++i) {
    if (counters.faults[i] > 0)
      return absl::InternalError(absl::StrCat("an input has a bad ", kernels::kFaultNames[i]));
  }
  return absl::OkStatus();
}

struct InputSet {
  kernels::Program program;
  std::vector<std::span<std::byte>> activations;
};

// What each set's program adds to a chain of neighbours.
absl::StatusOr<double> TimeBehind(Timer& timer, const Neighbour& neighbour,
                                  const std::vector<InputSet>& sets,
                                  const kernels::Context& context) {
  const auto time = [&](bool with_programs) {
    return timer.Time(sets.size(), [&](size_t i, cudaStream_t stream) {
      Produce(timer.Weights(i, neighbour.weight_bytes), sets[i].activations, stream);
      return with_programs ? kernels::LaunchOnCuda(sets[i].program, context, stream)
                           : cudaGetLastError();
    });
  };
  ABSL_ASSIGN_OR_RETURN(const double alone, time(false));
  ABSL_ASSIGN_OR_RETURN(const double both, time(true));
  return both - alone;
}

absl::StatusOr<KernelTiming> Measure(Timer& timer, const std::string& name, const Case& benchmark,
                                     int tokens) {
  Inputs inputs(timer.memory());
  const kernels::Context context = {
      reinterpret_cast<kernels::Counters*>(inputs.Take(sizeof(kernels::Counters)))};
  cudaMemsetAsync(context.counters, 0, sizeof(kernels::Counters), nullptr);
  std::vector<InputSet> sets;
  int64_t bytes = 0;
  while (sets.size() < kMaxSets && inputs.used() < kSetsBytes) {
    const Workload workload = benchmark.make(inputs, tokens);
    ABSL_ASSIGN_OR_RETURN(const runtime::Compiled compiled,
                          runtime::Compile({workload.ops.begin(), workload.ops.end()}, inputs));
    sets.push_back({compiled.program, inputs.TakeProduced()});
    bytes += workload.bytes;
  }
  bytes /= std::ssize(sets);

  KernelTiming timing = {name};
  if (tokens <= kMaxDecode) {
    for (const Neighbour& neighbour : kNeighbours) {
      ABSL_ASSIGN_OR_RETURN(const double time, TimeBehind(timer, neighbour, sets, context));
      timing.figures.emplace_back(neighbour.figure, time);
    }
    ABSL_RETURN_IF_ERROR(CheckNothingDropped(context));
    return timing;
  }
  const auto launch = [&](size_t i, cudaStream_t stream) {
    return kernels::LaunchOnCuda(sets[i].program, context, stream);
  };
  ABSL_ASSIGN_OR_RETURN(const double time, timer.Time(sets.size(), launch));
  ABSL_RETURN_IF_ERROR(CheckNothingDropped(context));
  ABSL_ASSIGN_OR_RETURN(const double copy, TimeCopy(timer, sets.size(), bytes));
  timing.figures = {{"us", time},
                    {"megabytes", bytes / 1e6},
                    {"copy_us", copy},
                    {"percent_of_copy", 100 * copy / time}};
  return timing;
}

}  // namespace

absl::Status MeasureKernels(std::string_view only,
                            const std::function<void(const KernelTiming&)>& report) {
  Timer timer;
  ABSL_RETURN_IF_ERROR(timer.Open());
  for (const Case& benchmark : KernelCases()) {
    for (const int tokens : benchmark.tokens) {
      const std::string name = absl::StrCat(benchmark.name, ", ", tokens, " tokens");
      if (!absl::StrContains(name, only)) continue;
      ABSL_ASSIGN_OR_RETURN(const KernelTiming timing, Measure(timer, name, benchmark, tokens),
                            _ << name);
      report(timing);
    }
  }
  return absl::OkStatus();
}

}  // namespace attnprep::bench
