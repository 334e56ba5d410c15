#include "kernels/cuda/heads.cuh"
#include "kernels/cuda/row.cuh"
#include "kernels/ops/unrotate_output/op.h"

namespace attnprep::kernels::cuda {
namespace {

// One warp for each kHeads heads of a token. kGroup is the scale_group.
template <int kGroup, int kHeads>
struct UnrotateOutputTask : QueryTask<UnrotateOutput> {
  static constexpr int kRegisters = kHeads > 2 ? 80 : 64;

  explicit UnrotateOutputTask(const Params& params) : QueryTask(params, params.heads, kHeads) {}

  ATTNPREP_HD void Assume(Assumptions& assumptions) {
    assumptions.Is(p.scale_group, kGroup);
    p.group_heads.IsPowerOfTwo(assumptions);
    assumptions.Holds(p.rope.data != nullptr);
    assumptions.Dense(p.positions, p.live.flags, p.live.slots);
    assumptions.Fp32(p.rope);
    groups.Assume(kHeads, assumptions);
  }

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

    // With no branch between them, the heads' exchanges overlap.
    Encoded encoded[kHeads];
#pragma unroll
    for (int i = 0; i < kHeads; ++i) {
      KvRow row = (covered ? packed[i] : KvRow::Packed{}).Unpack();
      row.RotateTail(angles);
      encoded[i] = Encode(row);
    }
    uint32_t spoiled = 0;
#pragma unroll
    for (int i = 0; i < kHeads; ++i) {
      if (i > 0 && first + i >= p.heads) break;
      Store(t, first + i, encoded[i]);
      spoiled += !AllOver<kWarpLanes>(encoded[i].finite);
    }
    const bool counts = live & (Lane() == 0);
    context.CountIf(counts & (spoiled > 0), Fault::kNonFinite, spoiled);
    context.CountIf(counts & !covered & (first == 0), Fault::kPosition);
  }

 private:
  struct Encoded {
    std::conditional_t<kGroup == 0, uint4, uint2> halves[2];
    float scales[2];
    bool finite;  // In this lane.
  };

  ATTNPREP_DEVICE static Encoded Encode(const KvRow& row) {
    Encoded encoded = {.finite = IsFinite(row.LaneAmax())};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Vec8& vec = row.halves[half];
      if constexpr (kGroup == 0) {
        encoded.halves[half] = vec.Pack();
      } else {
        const Scale scale = Params::ScaleFor(MaxOver<kGroup / kVecWidth>(vec.Amax()));
        encoded.halves[half] = vec.Times(scale.Inverse()).ToE4m3();
        encoded.scales[half] = scale.value;
      }
    }
    return encoded;
  }

  ATTNPREP_DEVICE void Store(int32_t t, int32_t head, const Encoded& encoded) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Write(p.ValuesAt(t, head) + KvRow::Column(half) * (kGroup == 0 ? 2 : 1),
            encoded.halves[half]);
    }
    if constexpr (kGroup != 0) {
      // A group's first lane stores the scale of its first half, and its second the other.
      const int half = Lane() % (kGroup / kVecWidth);
      if (half < 2) {
        p.StoreScale(t, head, KvRow::Column(half) / kGroup,
                     {half == 0 ? encoded.scales[0] : encoded.scales[1]});
      }
    }
  }
};

template <int kGroup>
cudaError_t LaunchUnrotate(const UnrotateOutput& p, const LaunchTarget& to) {
  if (p.tokens <= kFewTokens) {
    if (const auto error = int64_t{p.tokens} * p.heads <= kFewHeads
                               ? LaunchSpecialized(to, UnrotateOutputTask<kGroup, 1>(p))
                               : LaunchSpecialized(to, UnrotateOutputTask<kGroup, 2>(p)))
      return *error;
  }
  return LaunchTasks(to, UnrotateOutputTask<kGroup, 4>(p));
}

}  // namespace

int Launch(const UnrotateOutput& p, const LaunchTarget& to) {
  if (p.scale_group == 0) return LaunchUnrotate<0>(p, to);
  return p.scale_group == 128 ? LaunchUnrotate<128>(p, to) : LaunchUnrotate<32>(p, to);
}

}  // namespace attnprep::kernels::cuda
