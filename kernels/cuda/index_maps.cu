// Launches of the operations on indices, and the two small tasks among them.
#include "kernels/cuda/index_map.cuh"
#include "kernels/cuda/ops.cuh"

namespace attnprep::kernels::cuda {
namespace {

using Kind = IndexMap::Kind;

// One thread for each token.
struct CompressedSlotsTask : Task<CompressedSlots> {
  explicit CompressedSlotsTask(const Params& params)
      : Task{.blocks = static_cast<uint32_t>(CeilDiv(params.out.size, kThreads)), .p = params} {}

  ATTNPREP_HD void Describe(Form& form) {
    form.Dense(p.positions, p.requests, p.live.flags, p.live.slots, p.out);
    form.Direct(p.table);
  }

  ATTNPREP_DEVICE void Run(const Context& context, uint32_t block) const {
    const int32_t t = block * kThreads + threadIdx.x;
    if (t < p.out.size) p.out[t] = p.SlotOf(t, context);
  }
};

// A block looks at `each` tokens, and all its warps clear an empty one's heads. For few tokens,
// several blocks share them.
struct MaskEmptyRowsTask : Task<MaskEmptyRows> {
  static constexpr int kWarps = 8;
  static constexpr int kThreads = kWarps * kWarpLanes;
  static constexpr int kBlocks = 512;  // Roughly, where there is a choice.

  int32_t each;
  Divisor sharers;

  explicit MaskEmptyRowsTask(const Params& params)
      : Task{.p = params},
        each(std::min<int32_t>(CeilDiv(p.lengths.size, 2 * kBlocks), kWarpLanes)),
        sharers(p.attention.data ? std::clamp(kBlocks / 2 / p.lengths.size, 1, 8) : 1) {
    blocks = (CeilDiv(p.lengths.size, each) | 1) * sharers.value();
  }

  ATTNPREP_DEVICE void Run(const Context& context, uint32_t block) const {
    // A block's tokens are an odd distance apart, since empty ones come in runs or at even steps.
    const int32_t first = sharers.Quotient(block), apart = sharers.Quotient(blocks);
    const int32_t own = Lane() < each ? first + Lane() * apart : p.lengths.size;
    const int32_t warp = sharers.Remainder(block) * kWarps + UniformWarp();
    const int32_t warps = sharers.value() * kWarps;
    const int32_t length = p.lengths.Or(own, 1);
    context.CountIf((length < 0) & (warp == 0), Fault::kLength);
    for (uint32_t lanes = __ballot_sync(kAllLanes, length <= 0); lanes != 0; lanes &= lanes - 1) {
      const int32_t t = first + (__ffs(lanes) - 1) * apart;
#pragma unroll 1
      for (int32_t h = warp; p.attention.data && h < p.heads; h += warps) {
#pragma unroll 1
        for (int32_t at = 16 * Lane(); at < p.head_bytes; at += 16 * kWarpLanes)
          Write(p.attention.At(t, h) + at, uint4{});
      }
#pragma unroll 1
      for (int32_t h = warp * kWarpLanes + Lane(); p.lse.data && h < p.heads;
           h += warps * kWarpLanes)
        p.lse.At<float>(t)[h] = -INFINITY;
    }
  }
};

// With more rows than this, a warp for each fills the GPU.
constexpr int32_t kManyRows = 1024;

// Few rows get a block each, which takes a usual row in one pass.
template <Kind kKind, int kWarps, int kEach, int kEachOfMany>
cudaError_t LaunchMap(const IndexMap& p, const Destination& to) {
  return p.tokens > kManyRows ? LaunchUsualOrNot(to, IndexMapTask<kKind, 1, kEachOfMany>(p))
                              : LaunchUsualOrNot(to, IndexMapTask<kKind, kWarps, kEach>(p));
}

}  // namespace

cudaError_t Launch(const IndexMap& p, const Destination& to) {
  switch (p.kind) {
    case Kind::kTopK:
      if (p.columns <= 512) return LaunchMap<Kind::kTopK, 4, 4, 8>(p, to);
      return LaunchMap<Kind::kTopK, 12, 6, 8>(p, to);
    case Kind::kWindow:
      return LaunchMap<Kind::kWindow, 4, 1, 4>(p, to);
    case Kind::kCompressed:
      return LaunchMap<Kind::kCompressed, 4, 8, 8>(p, to);
    case Kind::kCombined:
      return LaunchMap<Kind::kCombined, 4, 5, 20>(p, to);
    default:
      return LaunchMap<Kind::kPools, 20, 4, 17>(p, to);
  }
}

cudaError_t Launch(const CompressedSlots& p, const Destination& to) {
  return LaunchUsualOrNot(to, CompressedSlotsTask(p));
}

cudaError_t Launch(const MaskEmptyRows& p, const Destination& to) {
  return LaunchTasks(to, MaskEmptyRowsTask(p));
}

}  // namespace attnprep::kernels::cuda
