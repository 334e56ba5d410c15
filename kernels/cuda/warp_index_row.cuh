// An index row spread over a whole warp, four neighbouring values in each lane. Four rows take
// more instructions than as IndexRows, but one gets from its load to its store sooner.
// All lanes of the warp call every method together.
#ifndef ATTNPREP_KERNELS_CUDA_WARP_INDEX_ROW_CUH_
#define ATTNPREP_KERNELS_CUDA_WARP_INDEX_ROW_CUH_

#include "kernels/cuda/row.cuh"

namespace attnprep::kernels::cuda {

struct WarpIndexRow {
  float v[4];

  // Of this lane's first value. The order is the one in which Hadamard's product takes them.
  ATTNPREP_DEVICE static int Column() { return Lane() % 4 * 8 + (Lane() & 4) + Lane() / 8 * 32; }

  ATTNPREP_DEVICE static uint2 LoadBf16(const std::byte* row) {
    return Read<uint2>(row + 2 * Column());
  }
  ATTNPREP_DEVICE static WarpIndexRow Of(float4 values) {
    return {values.x, values.y, values.z, values.w};
  }
  ATTNPREP_DEVICE static WarpIndexRow Of(float2 low, float2 high) {
    return {low.x, low.y, high.x, high.y};
  }
  ATTNPREP_DEVICE static WarpIndexRow Unpack(uint2 bits) {
    return Of(UnpackPair<Half::kBf16>(bits.x), UnpackPair<Half::kBf16>(bits.y));
  }
  ATTNPREP_DEVICE uint2 Pack() const {
    return {PackPair<Half::kBf16>(v[0], v[1]), PackPair<Half::kBf16>(v[2], v[3])};
  }
  ATTNPREP_DEVICE void StoreFp32(float* row) const {
    Write(row + Column(), float4{v[0], v[1], v[2], v[3]});
  }

  // The row whose value i is `f(i)`.
  template <typename F>
  ATTNPREP_DEVICE static WarpIndexRow Make(F f) {
    return {f(0), f(1), f(2), f(3)};
  }
  ATTNPREP_DEVICE WarpIndexRow Times(float gain) const {
    return Make([&](int i) { return v[i] * gain; });
  }
  ATTNPREP_DEVICE float LaneAmax() const {
    return MaxOrNan(MaxOrNan(fabsf(v[0]), fabsf(v[1])), MaxOrNan(fabsf(v[2]), fabsf(v[3])));
  }
  ATTNPREP_DEVICE float Squares() const {
    return SumOver<kWarpLanes>(fmaf(v[1], v[1], v[0] * v[0]) + fmaf(v[3], v[3], v[2] * v[2]));
  }
};

// The optional norm of index keys, with its weights loaded ahead.
class KeyNorm {
 public:
  ATTNPREP_DEVICE explicit KeyNorm(const Norm& norm) : norm_(norm) {
    if (norm.weight.data) weight_ = {norm.weight, WarpIndexRow::Column()};
    if (norm.bias.data) bias_ = {norm.bias, WarpIndexRow::Column()};
  }

  ATTNPREP_DEVICE uint2 Apply(uint2 key) const {
    return norm_.weight.data ? Unrounded(key).Pack() : key;
  }

  ATTNPREP_DEVICE WarpIndexRow Unrounded(uint2 key) const {
    const WarpIndexRow x = WarpIndexRow::Unpack(key);
    if (!norm_.weight.data) return x;
    const float sum = SumOver<kWarpLanes>((x.v[0] + x.v[1]) + (x.v[2] + x.v[3]));
    const float mean = norm_.bias.data ? sum * (1.0f / kIndexWidth) : 0;
    const WarpIndexRow centred = WarpIndexRow::Make([&](int i) { return x.v[i] - mean; });
    const WarpIndexRow unit = centred.Times(InverseRms<kIndexWidth>(centred.Squares(), norm_.eps));
    const WarpIndexRow weight = WarpIndexRow::Of(weight_.Get(norm_.weight.bf16));
    const WarpIndexRow bias = WarpIndexRow::Of(bias_.Get(norm_.bias.bf16));
    return WarpIndexRow::Make([&](int i) { return fmaf(unit.v[i], weight.v[i], bias.v[i]); });
  }

 private:
  Norm norm_;
  Loaded4 weight_;
  Loaded4 bias_;
};

// Any of the rotations of an index row. Each value becomes itself times a cosine plus its partner
// times a signed sine, as in RotatePair.
class WarpIndexRotation {
 public:
  ATTNPREP_DEVICE WarpIndexRotation(Rotation rotation, const RopeTable& table)
      : table_(table), rotation_(rotation) {}

  // Where this lane's angles are. Null if it does not turn, as outside the table.
  ATTNPREP_DEVICE const std::byte* AnglesAt(int64_t position) const {
    const bool turns =
        (rotation_ != Rotation::kNone) & table_.Covers(position) &
        ((WarpIndexRow::Column() >= kRopeWidth) == (rotation_ == Rotation::kLastAdjacent));
    const int offset = (WarpIndexRow::Column() >> !split()) % kPairs * (table_.bf16 ? 2 : 4);
    return turns ? table_.At(position).data + offset : nullptr;
  }

  ATTNPREP_DEVICE WarpIndexRotation Load(const std::byte* at) {
    turns_ = at;
    const Floats angles = {at, table_.bf16};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (turns_ & (split() | (i == 0))) {
        cos_[i] = {angles, 2 * i};
        sin_[i] = {angles, kPairs + 2 * i};
      }
    }
    return *this;
  }

  ATTNPREP_DEVICE WarpIndexRow Apply(const WarpIndexRow& row) const {
    const WarpIndexRow cos = WarpIndexRow::Of(cos_[0].Get(table_.bf16), cos_[1].Get(table_.bf16));
    const WarpIndexRow sin = WarpIndexRow::Of(sin_[0].Get(table_.bf16), sin_[1].Get(table_.bf16));
    const auto turn = [&](int i, float partner, float c, float s) {
      return turns_ ? fmaf(row.v[i], c, partner * s) : row.v[i];
    };
    if (!split()) {
      return WarpIndexRow::Make([&](int i) {
        return turn(i, row.v[i ^ 1], cos.v[i / 2], i % 2 ? sin.v[i / 2] : -sin.v[i / 2]);
      });
    }
    const bool first = WarpIndexRow::Column() < kPairs;
    return WarpIndexRow::Make([&](int i) {
      return turn(i, __shfl_xor_sync(kAllLanes, row.v[i], 8), cos.v[i],
                  first ? -sin.v[i] : sin.v[i]);
    });
  }

 private:
  static constexpr int kPairs = kRopeWidth / 2;

  ATTNPREP_DEVICE bool split() const { return rotation_ == Rotation::kFirstSplit; }

  RopeTable table_;
  Rotation rotation_;
  bool turns_ = false;
  Loaded2 cos_[2];
  Loaded2 sin_[2];
};

// The same stages as for an IndexRow, in the same order, and so the same bits.
ATTNPREP_DEVICE uint2 Hadamard(uint2 packed) {
  const uint4 a = {packed.x, packed.y, 0, 0};
  const float4 low = TimesHadamard16(a, false), high = TimesHadamard16(a, true);
  WarpIndexRow row = {low.x, low.y, high.x, high.y};
#pragma unroll
  for (const int lanes : {4, 16, 8})
    row = WarpIndexRow::Make([&](int i) { return Butterfly(row.v[i], lanes); });
  return row.Times(kHadamardGain).Pack();
}

}  // namespace attnprep::kernels::cuda

#endif  // ATTNPREP_KERNELS_CUDA_WARP_INDEX_ROW_CUH_
