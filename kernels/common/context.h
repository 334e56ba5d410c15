// What every operation gets besides its parameters.
#ifndef ATTNPREP_KERNELS_COMMON_CONTEXT_H_
#define ATTNPREP_KERNELS_COMMON_CONTEXT_H_

#include <array>
#include <cstdint>
#include <string_view>

#include "kernels/common/host_device.h"

struct CUstream_st;

namespace attnprep::kernels {

// What a kernel found wrong in device memory and worked around. Padding is not a fault.
enum class Fault : uint8_t {
  kSlot,       // A slot past the view.
  kPosition,   // A position outside the RoPE table, or negative.
  kRequest,    // A request number outside its table.
  kIndex,      // A row number past the block table, or otherwise out of range.
  kPage,       // A block-table entry outside the view.
  kLength,     // A length or start that is negative or does not fit the output.
  kState,      // Compressor state that is not that of the position wanted.
  kStep,       // Work on a managed cache that is not part of the step which its engine began.
  kScale,      // FP8 rows that meet another scale than the one which wrote them.
  kNonFinite,  // A row with a NaN or an infinity.
};

// Indexed by Fault.
inline constexpr std::array<std::string_view, 10> kFaultNames = {
    "slot",   "position", "request", "index", "page",
    "length", "state",    "step",    "scale", "non_finite"};

// In device memory, zero at first. Kernels only add to it.
struct Counters {
  uint64_t faults[kFaultNames.size()];
};

// When a program's last write is visible to the device, `*word` is set to `*source`, or to `value`
// if there is no source. All pointers are to device memory.
struct CompletionFlag {
  uint32_t* word = nullptr;  // Null for no flag.
  const uint32_t* source = nullptr;
  uint32_t value = 0;
};

struct Context {
  Counters* counters = nullptr;
  // Optional. While it is not 0, operations leave caches alone and index maps give -1.
  const uint32_t* abort = nullptr;
  // The program is part of a plan or a graph, so what its host knew of the step is out of date.
  bool replayed = false;

  // It can change during a launch, so no barrier may depend on it.
  ATTNPREP_HD uint32_t AbortWord() const {
#ifdef __CUDA_ARCH__
    return abort ? __ldcg(abort) : 0;
#else
    return abort ? __atomic_load_n(abort, __ATOMIC_RELAXED) : 0;
#endif
  }
  ATTNPREP_HD bool Aborted() const { return AbortWord() != 0; }

  ATTNPREP_HD void Count(Fault fault, uint32_t n = 1) const { CountIf(true, fault, n); }

  // On the GPU this is one predicated instruction, where a branch around Count costs several.
  // threadIdx.z is 0. It hides that all lanes have one address, for which ptxas would add a branch.
  ATTNPREP_HD void CountIf(bool condition, Fault fault, uint32_t n = 1) const {
#ifdef __CUDA_ARCH__
    asm volatile("{ .reg .pred p; setp.ne.s32 p, %2, 0; @p red.global.add.u64 [%0], %1; }"
                 :
                 : "l"(counters->faults + threadIdx.z + static_cast<int>(fault)), "l"(uint64_t{n}),
                   "r"(int{condition}));
#else
    if (condition)
      __atomic_fetch_add(&counters->faults[static_cast<int>(fault)], n, __ATOMIC_RELAXED);
#endif
  }
};

// Where an operation's kernels are launched. A Launch returns a cudaError_t.
struct LaunchTarget {
  Context context;
  CUstream_st* stream;
  // Whether the launches made for it include the program's first, and its last.
  bool first = true;
  bool last = true;

  LaunchTarget Part(bool begins, bool ends) const {
    return {context, stream, first && begins, last && ends};
  }
};

// Parameters may have a method Conclude(context), which one thread calls for the whole operation.
// It comes after all earlier operations, and in no order with the operation's own work.
template <typename Params>
concept Concludes = requires { &Params::Conclude; };

template <typename Params>
ATTNPREP_HD void Conclude(const Params& p, const Context& context) {
  if constexpr (Concludes<Params>) p.Conclude(context);
}

}  // namespace attnprep::kernels

#endif  // ATTNPREP_KERNELS_COMMON_CONTEXT_H_
