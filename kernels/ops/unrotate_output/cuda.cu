#include "kernels/cuda/heads.cuh"
#include "kernels/cuda/row.cuh"
#include "kernels/ops/unrotate_output/op.h"

namespace attnprep::kernels::cuda {
namespace {

// One warp for each kHeads heads of a token. kGroup is the scale_group.
template <int kGroup, int kHeads>
struct UnrotateOutputTask : QueryTask<UnrotateOutput> {
  static constexpr int kRegisters = kHeads > 1 ? 80 : 64;

  explicit UnrotateOutputTask(const Params& params) : QueryTask(params, params.heads, kHeads) {}

  ATTNPREP_DEVICE void Run(const Context& context, uint32_t block) const {
    const auto [t, first] = groups.Of(block);
    if (t >= p.tokens) return;
    const int64_t position = p.positions[t];
    KvRow::Packed packed[kHeads];
#pragma unroll
    for (int i = 0; i < kHeads; ++i)
      packed[i] = KvRow::Packed::Load(p.attention.At(t, first + i), first + i < p.heads);
    const bool live = p.live(t), covered = p.rope.Covers(position);
    Angles angles = KvRow::LoadAngles(p.rope, position);
    angles.sin = {-angles.sin.x, -angles.sin.y, -angles.sin.z, -angles.sin.w};

    uint32_t spoiled = 0;
#pragma unroll
    for (int i = 0; i < kHeads; ++i) {
      if (first + i >= p.heads) break;
      KvRow row = {};
      if (covered) {
        row = packed[i].Unpack();
        row.RotateTail(angles);
      }
      spoiled += !row.Finite();
      Store(t, first + i, row);
    }
    const bool counts = live & (Lane() == 0);
    context.CountIf(counts & (spoiled > 0), Fault::kNonFinite, spoiled);
    context.CountIf(counts & !covered & (first == 0), Fault::kPosition);
  }

 private:
  ATTNPREP_DEVICE void Store(int32_t t, int32_t head, KvRow row) const {
    if constexpr (kGroup == 0) {
      row.Pack().Store(p.ValuesAt(t, head));
    } else {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Vec8& vec = row.halves[half];
        const int column = KvRow::Column(half);
        const Scale scale = Params::ScaleFor(MaxOver<kGroup / kVecWidth>(vec.Amax()));
        vec = vec.Times(scale.Inverse());
        if (column % kGroup == 0) p.StoreScale(t, head, column / kGroup, scale);
      }
      row.StoreE4m3(p.ValuesAt(t, head));
    }
  }
};

template <int kGroup>
cudaError_t LaunchUnrotate(const UnrotateOutput& p, const LaunchTarget& to) {
  return p.tokens <= kFewTokens ? LaunchTasks(to, UnrotateOutputTask<kGroup, 1>(p))
                                : LaunchTasks(to, UnrotateOutputTask<kGroup, 4>(p));
}

}  // namespace

int Launch(const UnrotateOutput& p, const LaunchTarget& to) {
  if (p.scale_group == 0) return LaunchUnrotate<0>(p, to);
  return p.scale_group == 128 ? LaunchUnrotate<128>(p, to) : LaunchUnrotate<32>(p, to);
}

}  // namespace attnprep::kernels::cuda
