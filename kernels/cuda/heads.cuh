// What the tasks for queries share.
#ifndef ATTNPREP_KERNELS_CUDA_HEADS_CUH_
#define ATTNPREP_KERNELS_CUDA_HEADS_CUH_

#include <algorithm>

#include "kernels/cuda/prefetch.cuh"
#include "kernels/cuda/specialized.cuh"

namespace attnprep::kernels::cuda {

// Up to this many heads in all, each can have a warp and that warp a scheduler.
inline constexpr int64_t kFewHeads = 512;

// Deals each warp some neighbouring heads of one token, which share the token's angles.
class HeadGroups {
 public:
  struct Group {
    int32_t token;
    int32_t first_head;
  };

  HeadGroups() = default;
  HeadGroups(int32_t heads, int32_t each)
      : each_(each), per_token_(std::max<int32_t>(CeilDiv(heads, each), 1)) {}

  ATTNPREP_HD int32_t each() const { return each_; }
  ATTNPREP_HD void Assume(int32_t each, Assumptions& assumptions) { assumptions.Is(each_, each); }
  uint32_t Blocks(int32_t tokens, int threads) const {
    return BlocksOfWarps(int64_t{tokens} * per_token_.value(), threads);
  }
  ATTNPREP_DEVICE Group Of(uint32_t block) const {
    const int32_t warp = GridWarp(block);
    return {static_cast<int32_t>(per_token_.Quotient(warp)),
            static_cast<int32_t>(per_token_.Remainder(warp) * each_)};
  }

 private:
  int32_t each_ = 1;
  Divisor per_token_;
};

// A task that only rotates and encodes a query's heads, `each` of them in a warp.
template <typename P>
struct QueryTask : Task<P> {
  HeadGroups groups;

  QueryTask() = default;
  QueryTask(const P& params, int32_t heads, int32_t each, int threads = kBlockThreads)
      : Task<P>{.prefetch_warps = PrefetchWarps(params.positions.size), .p = params},
        groups(heads, each) {
    this->blocks = groups.Blocks(params.tokens, threads);
  }

  ATTNPREP_DEVICE void PrefetchFor(int32_t t) const {
    PrefetchAngles(this->p.rope, this->p.positions[t]);
  }
};

}  // namespace attnprep::kernels::cuda

#endif  // ATTNPREP_KERNELS_CUDA_HEADS_CUH_
