// A row spread over kWidth / 16 neighbouring lanes: a warp for 512 values, a quarter for 128. Each
// lane holds one Vec8 of either half of the row, so that every access is contiguous over the
// lanes. All lanes of the warp call every method together, whether or not their row is live.
#ifndef ATTNPREP_KERNELS_CUDA_ROW_CUH_
#define ATTNPREP_KERNELS_CUDA_ROW_CUH_

#include "kernels/cuda/vec8.cuh"

namespace attnprep::kernels::cuda {

// The gain that normalizes a row whose squares add up to `squares`.
template <int kWidth>
ATTNPREP_DEVICE float InverseRms(float squares, float eps) {
  return rsqrtf(fmaf(squares, 1.0f / kWidth, eps));
}

template <int kWidth>
struct Row {
  static constexpr int kLanes = kWidth / (2 * kVecWidth);
  static constexpr int kPerWarp = kWarpLanes / kLanes;
  static constexpr int kRopeLanes = kRopeWidth / kVecWidth;

  Vec8 halves[2];

  // This thread's place within its row, and its row's place within the warp.
  ATTNPREP_DEVICE static int Place() { return Lane() % kLanes; }
  ATTNPREP_DEVICE static int InWarp() { return Lane() / kLanes; }
  ATTNPREP_DEVICE static int Column(int half) { return half * (kWidth / 2) + Place() * kVecWidth; }
  // Whether this thread's second Vec8 lies in the row's last 64 values.
  ATTNPREP_DEVICE static bool InTail() { return Place() >= kLanes - kRopeLanes; }

  // The row as 16-bit values. Several can be in flight in few registers.
  struct Packed {
    uint4 halves[2];

    // Zeros unless `live`.
    ATTNPREP_DEVICE static Packed Load(const std::byte* from, bool live = true) {
      if (!live) return {};
      return {{Read<uint4>(from + 2 * Column(0)), Read<uint4>(from + 2 * Column(1))}};
    }
    ATTNPREP_DEVICE void Store(std::byte* to) const {
      Write(to + 2 * Column(0), halves[0]);
      Write(to + 2 * Column(1), halves[1]);
    }
    template <Half kHalf = Half::kBf16>
    ATTNPREP_DEVICE Row Unpack() const {
      return {{Vec8::Unpack<kHalf>(halves[0]), Vec8::Unpack<kHalf>(halves[1])}};
    }
  };

  // A norm's weights, converted only when they are used. Zeros if there are none.
  class Weights {
   public:
    ATTNPREP_DEVICE explicit Weights(const Floats& from) : bf16_(from.bf16) {
      if (!from.data) return;
#pragma unroll
      for (int i = 0; i < 4; ++i) parts_[i] = {from, Column(i / 2) + i % 2 * 4};
    }
    ATTNPREP_DEVICE Row Get() const {
      return {{Vec8::Join(parts_[0].Get(bf16_), parts_[1].Get(bf16_)),
               Vec8::Join(parts_[2].Get(bf16_), parts_[3].Get(bf16_))}};
    }

   private:
    bool bf16_;
    Loaded4 parts_[4];
  };

  template <Half kHalf = Half::kBf16>
  ATTNPREP_DEVICE Packed Pack() const {
    return {{halves[0].template Pack<kHalf>(), halves[1].template Pack<kHalf>()}};
  }
  ATTNPREP_DEVICE void StoreE4m3(std::byte* to) const {
    Write(to + Column(0), halves[0].ToE4m3());
    Write(to + Column(1), halves[1].ToE4m3());
  }

  ATTNPREP_DEVICE float& at(int i) { return halves[i / kVecWidth].v[i % kVecWidth]; }
  ATTNPREP_DEVICE float at(int i) const { return halves[i / kVecWidth].v[i % kVecWidth]; }
  // Calls `f(i)` for each of this thread's values.
  template <typename F>
  ATTNPREP_DEVICE static void Each(F f) {
#pragma unroll
    for (int i = 0; i < 2 * kVecWidth; ++i) f(i);
  }

  ATTNPREP_DEVICE float LaneAmax() const { return MaxOrNan(halves[0].Amax(), halves[1].Amax()); }
  ATTNPREP_DEVICE bool Finite() const { return AllOver<kLanes>(IsFinite(LaneAmax())); }

  template <Half kHalf = Half::kBf16>
  ATTNPREP_DEVICE void Round() {
    *this = Pack<kHalf>().template Unpack<kHalf>();
  }
  ATTNPREP_DEVICE void Multiply(float gain) {
    Each([&](int i) { at(i) *= gain; });
  }
  ATTNPREP_DEVICE void Multiply(const Row& weight) {
    Each([&](int i) { at(i) *= weight.at(i); });
  }

  ATTNPREP_DEVICE Row Over(const Scale& scale) const {
    if (scale.power_of_two)
      return {{halves[0].Times(scale.Inverse()), halves[1].Times(scale.Inverse())}};
    return {{halves[0].Over(scale), halves[1].Over(scale)}};
  }

  // Returns whether the sum of squares was finite.
  ATTNPREP_DEVICE bool RmsNorm(float eps) {
    float sums[2] = {};
    Each([&](int i) { sums[i % 2] = fmaf(at(i), at(i), sums[i % 2]); });
    const float squares = SumOver<kLanes>(sums[0] + sums[1]);
    Multiply(InverseRms<kWidth>(squares, eps));
    return IsFinite(squares);
  }

  // This thread's angles, for adjacent pairs. It waits for them, so load them last.
  ATTNPREP_DEVICE static Angles LoadAngles(const RopeTable& table, int64_t position) {
    return Angles::Load(table.At(position), Place() % kRopeLanes * (kVecWidth / 2),
                        table.data && table.Covers(position));
  }
  ATTNPREP_DEVICE void RotateTail(const Angles& angles) {
    if (InTail()) halves[1].Rotate(angles);
  }
};

using KvRow = Row<kKvWidth>;
using IndexRow = Row<kIndexWidth>;

// The Hadamard rotation of an index row has seven stages, one for each bit of a value's column,
// which can run in any order. The tensor cores do four at once, as a product with the 16 x 16
// Hadamard matrix: they mix four neighbouring values with those of the other lanes of a group of
// four. `bf16` holds two such fours. The result is the first pair of each, or the `second`.
ATTNPREP_DEVICE float4 TimesHadamard16(uint4 bf16, bool second) {
  // Entry (k, n) is negative if k and n share an odd number of bits. This lane holds k = 2 * (lane
  // % 4) and the next, for n = lane / 4; adding 8 to both negates them.
  constexpr uint32_t kOnes = 0x3F803F80;
  const int n = Lane() / 4;
  const uint32_t h = kOnes ^ (__popc(Lane() % 4 * 2 & n) % 2 ? kPairSigns : 0) ^ (n % 2) << 31;
  float4 d;
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%10, %10, %10, %10};"
      : "=f"(d.x), "=f"(d.y), "=f"(d.z), "=f"(d.w)
      : "r"(bf16.x), "r"(bf16.z), "r"(bf16.y), "r"(bf16.w), "r"(h),
        "r"(second ? h ^ kPairSigns : h), "f"(0.0f));
  return d;
}

// One stage, between lanes that are `lanes` apart.
ATTNPREP_DEVICE float Butterfly(float x, int lanes) {
  return fmaf(x, Lane() & lanes ? -1.0f : 1.0f, __shfl_xor_sync(kAllLanes, x, lanes));
}

// The whole rotation, rounded to bf16.
ATTNPREP_DEVICE IndexRow::Packed Hadamard(const IndexRow::Packed& packed) {
  IndexRow row;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float4 a = TimesHadamard16(packed.halves[half], false);
    const float4 b = TimesHadamard16(packed.halves[half], true);
    row.halves[half] = {{a.x, a.y, b.x, b.y, a.z, a.w, b.z, b.w}};
  }
#pragma unroll
  for (const int stride : {4, kVecWidth}) {
    IndexRow::Each([&](int i) {
      if (i & stride) return;
      const float a = row.at(i), b = row.at(i | stride);
      row.at(i) = a + b;
      row.at(i | stride) = a - b;
    });
  }
  IndexRow::Each([&](int i) { row.at(i) = Butterfly(row.at(i), 4); });
  row.Multiply(kHadamardGain);
  return row.Pack();
}

// Any of the rotations of an index row. A half of the row is exactly the 64 values that turn.
class IndexRotation {
 public:
  ATTNPREP_DEVICE IndexRotation(Rotation rotation, const RopeTable& table)
      : table_(table), rotation_(rotation) {}

  // Where this lane's angles are. Null without a table or outside it.
  ATTNPREP_DEVICE const std::byte* AnglesAt(int64_t position) const {
    const int pair =
        split() ? IndexRow::Place() % kPartner * kVecWidth : IndexRow::Place() * (kVecWidth / 2);
    const bool turns = (table_.data != nullptr) & table_.Covers(position);
    return turns ? table_.At(position).data + pair * (table_.bf16 ? 2 : 4) : nullptr;
  }

  // It waits for the angles, so call it last.
  ATTNPREP_DEVICE IndexRotation Load(const std::byte* at) {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      angles_[i] = Angles::Load({at, table_.bf16}, 4 * i, (at != nullptr) & (split() | (i == 0)));
    return *this;
  }

  ATTNPREP_DEVICE IndexRow::Packed Apply(IndexRow::Packed row) const {
    if (rotation_ == Rotation::kLastAdjacent) {
      row.halves[1] = Rotated(row.halves[1], angles_[0]);
    } else if (rotation_ != Rotation::kNone) {
      row.halves[0] = split() ? Split(row.halves[0]).Pack() : Rotated(row.halves[0], angles_[0]);
    }
    return row;
  }

  ATTNPREP_DEVICE IndexRow Unrounded(const IndexRow::Packed& packed) const {
    IndexRow row = packed.Unpack();
    if (rotation_ == Rotation::kLastAdjacent) row.halves[1].Rotate(angles_[0]);
    if (rotation_ == Rotation::kFirstAdjacent) row.halves[0].Rotate(angles_[0]);
    if (split()) row.halves[0] = Split(packed.halves[0]);
    return row;
  }

 private:
  static constexpr int kPartner = kRopeWidth / 2 / kVecWidth;  // Lanes between a split pair.

  ATTNPREP_DEVICE bool split() const { return rotation_ == Rotation::kFirstSplit; }

  ATTNPREP_DEVICE Vec8 Split(uint4 packed) const {
    // The lane with a pair's first value gets the second one negated.
    const uint32_t signs = IndexRow::Place() < kPartner ? kPairSigns : 0;
    const auto swap = [&](uint32_t pair) {
      return __shfl_xor_sync(kAllLanes, pair, kPartner) ^ signs;
    };
    const Vec8 other =
        Vec8::Unpack({swap(packed.x), swap(packed.y), swap(packed.z), swap(packed.w)});
    const Vec8 cos = Vec8::Join(angles_[0].cos, angles_[1].cos);
    const Vec8 sin = Vec8::Join(angles_[0].sin, angles_[1].sin);
    Vec8 vec = Vec8::Unpack(packed);
#pragma unroll
    for (int i = 0; i < kVecWidth; ++i) vec.v[i] = fmaf(vec.v[i], cos.v[i], other.v[i] * sin.v[i]);
    return vec;
  }

  RopeTable table_;
  Rotation rotation_;
  Angles angles_[2] = {};
};

}  // namespace attnprep::kernels::cuda

#endif  // ATTNPREP_KERNELS_CUDA_ROW_CUH_
