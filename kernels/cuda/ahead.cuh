// Working out a warp's addresses while the kernel before still runs.
//
// From a token to the rows that it reads and writes is a chain of loads: its position, its request,
// a block table's entry. Those words seldom come from the kernel just before, but they may. So a
// warp follows the chain before the wait, and notes each word. After the wait it reads them all
// again at once, beside its data, and starts over if one has changed or a fault is to be counted.
#ifndef ATTNPREP_KERNELS_CUDA_AHEAD_CUH_
#define ATTNPREP_KERNELS_CUDA_AHEAD_CUH_

#include <utility>

#include "kernels/cuda/launch.cuh"

namespace attnprep::kernels::cuda {

// The context of a task that should work ahead.
struct EagerContext : Context {};

// What a plan gets when it runs after the wait.
struct PlainContext : Context {
  template <typename... T>
  ATTNPREP_DEVICE void Ready(T&...) const {}
};

// Stands in for a Context, and notes what is read through it. Lanes that are kPeriod apart must
// read the same words, so they share the notes, kNotes each.
template <int kPeriod, int kNotes>
class Witness {
 public:
  // `settled` says that earlier kernels have ended.
  ATTNPREP_DEVICE Witness(const Context& context, bool settled)
      : context_(context), settled_(settled) {}

  template <typename T>
  ATTNPREP_DEVICE T Read(const T* at, bool wanted, T otherwise) const {
    const T value = wanted ? __ldcg(at) : T{};
    const auto* bytes = reinterpret_cast<const uint8_t*>(at);
    Note(wanted ? bytes : nullptr, value, sizeof(T) == 1);
    if constexpr (sizeof(T) == 8) Note(wanted ? bytes + 4 : nullptr, value >> 32, false);
    return wanted ? value : otherwise;
  }

  ATTNPREP_DEVICE bool Aborted() const { return Read(context_.abort, context_.abort, 0u); }

  ATTNPREP_DEVICE void CountIf(bool condition, Fault fault) const {
    faulty_ |= condition;
    context_.CountIf(condition & settled_, fault);
  }

  // Has these worked out before the wait.
  template <typename... T>
  ATTNPREP_DEVICE void Ready(T&... values) const {
    ready_ ^= (Fixed(values) ^ ...);
  }

  // Waits, starts reading the noted words again, and returns what `load` returns. Sets `valid` to
  // whether the guess was good, in the whole warp.
  template <typename Load>
  ATTNPREP_DEVICE auto AwaitAndLoad(Load load, bool& valid) {
    int32_t spoiled = faulty_ | (words_ > kNotes * kSharers);
#pragma unroll
    for (int i = 0; i < kNotes; ++i) Ready(at_[i]);
    Ready(spoiled);
    Keep(ready_);
    AwaitEarlierKernels();
    // Two loads into one register would wait for each other.
    uint32_t words[kNotes], bytes[kNotes];
#pragma unroll
    for (int i = 0; i < kNotes; ++i) {
      words[i] = at_[i] && !byte_[i] ? __ldcg(reinterpret_cast<const uint32_t*>(at_[i])) : 0;
      bytes[i] = at_[i] && byte_[i] ? __ldcg(at_[i]) : 0;
    }
    const auto loaded = load();
#pragma unroll
    for (int i = 0; i < kNotes; ++i) spoiled |= words[i] ^ bytes[i] ^ was_[i];
    valid = __all_sync(kAllLanes, spoiled == 0);
    return loaded;
  }

 private:
  static constexpr int kSharers = kWarpLanes / kPeriod;

  ATTNPREP_DEVICE void Note(const uint8_t* at, uint32_t word, bool byte) const {
#pragma unroll
    for (int i = 0; i < kNotes; ++i) {
      if (words_ / kSharers != i) continue;
      const bool mine = words_ % kSharers == Lane() / kPeriod;
      at_[i] = mine ? at : at_[i];
      was_[i] = mine ? word : was_[i];
      byte_[i] |= mine & byte;
    }
    ++words_;
  }

  const Context& context_;
  bool settled_;
  mutable bool faulty_ = false;
  mutable uint32_t words_ = 0;
  mutable uint32_t ready_ = 0;
  mutable const uint8_t* at_[kNotes] = {};
  mutable bool byte_[kNotes] = {};
  mutable uint32_t was_[kNotes] = {};
};

// Waits for earlier kernels, and returns `plan(context)` and `load(that plan)`. The whole warp
// calls it. `plan` must read and count only through its argument. `load` must not write, and must
// stay in bounds whatever the plan read.
template <int kPeriod, int kNotes, typename Plan, typename Load>
ATTNPREP_DEVICE auto PlanAndLoad(const EagerContext& context, Plan plan, Load load) {
#pragma unroll 1
  for (int32_t settled = 0;; settled = 1) {
    Fixed(settled);  // Or the compiler would make two copies of the loop's body.
    Witness<kPeriod, kNotes> witness(context, settled);
    const auto planned = plan(witness);
    bool valid;
    const auto loaded = witness.AwaitAndLoad([&] { return load(planned); }, valid);
    if (valid | settled) return std::pair(planned, loaded);
  }
}

template <int, int, typename Plan, typename Load>
ATTNPREP_DEVICE auto PlanAndLoad(const Context& context, Plan plan, Load load) {
  AwaitEarlierKernels();
  const auto planned = plan(PlainContext{context});
  return std::pair(planned, load(planned));
}

}  // namespace attnprep::kernels::cuda

#endif  // ATTNPREP_KERNELS_CUDA_AHEAD_CUH_
