// Pooling a group's members, and finishing the row. Decode steps and prefills share this code, so
// any chunking gives the same bits.
#ifndef ATTNPREP_KERNELS_OPS_COMPRESS_POOLING_CUH_
#define ATTNPREP_KERNELS_OPS_COMPRESS_POOLING_CUH_

#include "kernels/cuda/encode_index.cuh"
#include "kernels/cuda/placement.cuh"
#include "kernels/ops/compress/groups.cuh"

namespace attnprep::kernels::cuda {

// Two neighbouring channels.
struct Pooling2 {
  Pooling x;
  Pooling y;

  ATTNPREP_DEVICE static Pooling2 Empty() { return {Pooling::Empty(), Pooling::Empty()}; }

  struct Member {
    float2 value;
    float2 score;
    float2 ape;
  };

  template <int kMembers>
  ATTNPREP_DEVICE static Pooling2 Of(const Member (&members)[kMembers]) {
    const Channel<kMembers> xs(members, &float2::x), ys(members, &float2::y);
    return {Pooling::Of(xs.scores, xs.values), Pooling::Of(ys.scores, ys.values)};
  }

  template <int kMembers>
  ATTNPREP_DEVICE void Add(const Member (&members)[kMembers]) {
    const Channel<kMembers> xs(members, &float2::x), ys(members, &float2::y);
    x.Add(xs.scores, xs.values);
    y.Add(ys.scores, ys.values);
  }

  ATTNPREP_DEVICE float2 Mean() const { return {x.Mean(), y.Mean()}; }

  // `state` points at the first channel's place in a row of online state, or is null for none.
  ATTNPREP_DEVICE static Pooling2 Load(const float* state) {
    if (!state) return Empty();
    const auto max = Read<float2>(state), sum = Read<float2>(state + kKvWidth),
               total = Read<float2>(state + 2 * kKvWidth);
    return {{max.x, sum.x, total.x}, {max.y, sum.y, total.y}};
  }
  ATTNPREP_DEVICE void Save(float* state) const {
    Write(state, float2{x.max, y.max});
    Write(state + kKvWidth, float2{x.sum, y.sum});
    Write(state + 2 * kKvWidth, float2{x.total, y.total});
  }

 private:
  template <int kMembers>
  struct Channel {
    ATTNPREP_DEVICE Channel(const Member (&members)[kMembers], float float2::* channel) {
#pragma unroll
      for (int j = 0; j < kMembers; ++j) {
        scores[j] = members[j].score.*channel + members[j].ape.*channel;
        values[j] = members[j].value.*channel;
      }
    }

    float scores[kMembers];
    float values[kMembers];
  };
};

// Two channels of kCount members, as they load. `kToScore` is from a value to its score.
template <int kCount, int kToScore>
struct Members {
  template <typename Ape>
  ATTNPREP_DEVICE void LoadApe(Ape ape) {
#pragma unroll
    for (int j = 0; j < kCount; ++j) each[j].ape = Read<float2>(ape(j));
  }

  // Lane `first + j` has the `row` of member j.
  ATTNPREP_DEVICE void LoadRows(const float* row, int first, int column) {
#pragma unroll
    for (int j = kCount - 1; j >= 0; --j) {  // The newest is the least likely to be in L2.
      const float* from = FromLane(row, first + j) + column;
      each[j].value = Read<float2>(from);
      each[j].score = Read<float2>(from + kToScore);
    }
  }

  Pooling2::Member each[kCount];
};

ATTNPREP_DEVICE int64_t GroupStart(const Compress& p, const Token& token) {
  return token.position - (p.groups.ratio - 1);
}

// Brings what an emitter reads into L2. One warp calls it.
ATTNPREP_DEVICE void PrefetchForEmit(const Compress& p, const Token& token) {
  PrefetchFloats(p.norm.weight, p.pages.width);
  PrefetchAngles(p.rope, GroupStart(p, token));
}

// Normalizes, rotates and stores one part of a pooled KV row: 64 channels, two in each lane. That
// is a group with one scale, or the rotary part. Made early, so that its loads overlap the pooling.
class KvEmitter {
 public:
  static constexpr int kChannels = 2 * kWarpLanes;
  static constexpr int kParts = kKvWidth / kChannels;
  static_assert(kChannels == kRopeWidth);

  ATTNPREP_DEVICE KvEmitter(const Compress& p, const Token& token, int part)
      : p_(p), part_(part), weight_(p.norm.weight, column()) {
    if (const int64_t position = GroupStart(p, token); rotary() & p.rope.Covers(position)) {
      cos_ = {p.rope.At(position), Lane()};
      sin_ = {p.rope.At(position), kWarpLanes + Lane()};
    }
  }

  ATTNPREP_DEVICE int column() const { return part_ * kChannels + 2 * Lane(); }

  ATTNPREP_DEVICE static float SquaresOfPart(float2 pooled) {
    return SumOver<kWarpLanes>(fmaf(pooled.y, pooled.y, pooled.x * pooled.x));
  }

  // `of_parts` is each part's SquaresOfPart, in shared memory and aligned to 16 bytes.
  ATTNPREP_DEVICE void Emit(float2 pooled, const float* of_parts, RowAddress to,
                            const Context& context) const {
    const auto sum = [](float4 x) { return (x.x + x.y) + (x.z + x.w); };
    const auto* halves = reinterpret_cast<const float4*>(of_parts);
    const float squares = sum(halves[0]) + sum(halves[1]);
    if (!to.values) return;
    const float gain = InverseRms<kKvWidth>(squares, p_.norm.eps);
    const float2 weight = weight_.Get(p_.norm.weight.bf16);
    float a = pooled.x * gain * weight.x, b = pooled.y * gain * weight.y;
    if (rotary()) RotatePair(a, b, cos_.Get(p_.rope.bf16), sin_.Get(p_.rope.bf16));
    const uint32_t pair = PackPair<Half::kBf16>(a, b);
    V4KvFormats::Visit(p_.pages.encoding.format, [&]<typename F>(F) { Encode<F>(pair, to); });
    // What only the weights spoil is counted by each part that it is in.
    const bool spoiled = __any_sync(kAllLanes, !(IsFinite(a) & IsFinite(b)));
    context.CountIf(IsFinite(squares) ? spoiled & (Lane() == 0) : column() == 0, Fault::kNonFinite);
  }

 private:
  ATTNPREP_DEVICE bool rotary() const { return part_ == kParts - 1; }

  template <typename F>
  ATTNPREP_DEVICE void Encode(uint32_t pair, RowAddress to) const {
    static_assert(F::IsE4m3() && F::kGroup <= kChannels && F::kQuantized % kChannels == 0);
    float gain = p_.kv_gain;
    if constexpr (F::HasGroups()) {
      static_assert(F::ScaleType::kOnlyPowersOfTwo);
      const float own = AmaxOfPair(pair);
      const Scale scale =
          F::ScaleFor(p_.pages.encoding.rule,
                      F::kGroup == kChannels ? MaxOverWarp(own) : MaxOver<F::kGroup / 2>(own));
      gain = scale.Inverse();
      if (F::StartsScale(column()))
        Write(F::ScaleAt(to, column()), F::StoredScale(scale, column()));
    }
    const float2 x = UnpackPair<Half::kBf16>(pair);
    if (F::kQuantized >= kKvWidth || (F::kQuantized > 0 && part_ < F::kQuantized / kChannels)) {
      Write<uint16_t>(F::ElementAt(to, column()), PackE4m3(x.x * gain, x.y * gain));
    } else {
      Write(F::TailAt(to, column()), pair);
    }
  }

  const Compress& p_;
  int part_;
  Loaded2 weight_;
  Loaded1 cos_;
  Loaded1 sin_;
};

// The blocks of a compressor, and of what is fused with it: a warp for each part of a KV row.
inline constexpr int kCompressorThreads = KvEmitter::kParts * kWarpLanes;

// The same as KvEmitter for a whole index row.
class IndexEmitter {
 public:
  ATTNPREP_DEVICE IndexEmitter(const Compress& p, const Token& token)
      : p_(p),
        weight_(p.norm.weight, WarpIndexRow::Column()),
        rotation_(Rotation::kLastAdjacent, p.rope) {
    rotation_.Load(rotation_.AnglesAt(GroupStart(p, token)));
  }

  ATTNPREP_DEVICE void Emit(const WarpIndexRow& pooled, RowAddress to,
                            const Context& context) const {
    const float squares = pooled.Squares();
    const WarpIndexRow unit = pooled.Times(InverseRms<kIndexWidth>(squares, p_.norm.eps));
    const WarpIndexRow weight = WarpIndexRow::Of(weight_.Get(p_.norm.weight.bf16));
    const WarpIndexRow row =
        rotation_.Apply(WarpIndexRow::Make([&](int i) { return unit.v[i] * weight.v[i]; }));
    const bool finite = StoreIndex(row.Pack(), p_.pages.encoding, to, to.values).finite;
    context.CountIf(!(IsFinite(squares) & finite) && to.values && Lane() == 0, Fault::kNonFinite);
  }

 private:
  const Compress& p_;
  Loaded4 weight_;
  WarpIndexRotation rotation_;
};

}  // namespace attnprep::kernels::cuda

#endif  // ATTNPREP_KERNELS_OPS_COMPRESS_POOLING_CUH_
