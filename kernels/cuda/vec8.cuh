// Eight neighbouring values in one thread: 16 bytes in memory as bf16, the widest access.
#ifndef ATTNPREP_KERNELS_CUDA_VEC8_CUH_
#define ATTNPREP_KERNELS_CUDA_VEC8_CUH_

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "kernels/common/arguments.h"
#include "kernels/cuda/warp.cuh"

namespace attnprep::kernels::cuda {

inline constexpr int kVecWidth = 8;

inline constexpr uint32_t kPairSigns = 0x80008000;

ATTNPREP_DEVICE __nv_bfloat162 AsBf16Pair(uint32_t bits) {
  return reinterpret_cast<__nv_bfloat162&>(bits);
}
template <typename Pair>
ATTNPREP_DEVICE uint32_t PairBits(const Pair& pair) {
  return reinterpret_cast<const uint32_t&>(pair);
}

template <Half kHalf>
ATTNPREP_DEVICE float2 UnpackPair(uint32_t bits) {
  if constexpr (kHalf == Half::kFp16) return __half22float2(reinterpret_cast<__half2&>(bits));
  return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xFFFF0000)};
}

template <Half kHalf>
ATTNPREP_DEVICE uint32_t PackPair(float a, float b) {
  if constexpr (kHalf == Half::kFp16) return PairBits(__floats2half2_rn(a, b));
  return PairBits(__floats2bfloat162_rn(a, b));
}

// Saturates. The result has 16 bits.
ATTNPREP_DEVICE uint32_t PackE4m3(float a, float b) {
  return __nv_cvt_float2_to_fp8x2({a, b}, __NV_SATFINITE, __NV_E4M3);
}

// Index rows stay in pairs of bf16 as long as they can: their kernels are short of issue slots.
// The signs of this result mean nothing.
ATTNPREP_DEVICE uint32_t LargerMagnitudes(uint32_t a, uint32_t b) {
  asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

ATTNPREP_DEVICE uint32_t LargestMagnitudes(uint4 vec) {
  return LargerMagnitudes(LargerMagnitudes(vec.x, vec.y), LargerMagnitudes(vec.z, vec.w));
}

ATTNPREP_DEVICE float AmaxOfPair(uint32_t pair) {
  return FromBits(LargerMagnitudes(pair, pair << 16) & 0x7FFF0000);
}

// Four values of a Floats as they were loaded. Converting them waits for the load, so a thread
// first issues all its loads and then converts.
class Loaded4 {
 public:
  Loaded4() = default;
  ATTNPREP_DEVICE Loaded4(const Floats& from, int i) {
    if (from.bf16) {
      const auto bits = Read<uint2>(from.data + 2 * i);
      bits_ = {bits.x, bits.y};
    } else {
      bits_ = Read<uint4>(from.data + 4 * i);
    }
  }

  ATTNPREP_DEVICE float4 Get(bool bf16) const {
    if (!bf16) return reinterpret_cast<const float4&>(bits_);
    const float2 low = UnpackPair<Half::kBf16>(bits_.x), high = UnpackPair<Half::kBf16>(bits_.y);
    return {low.x, low.y, high.x, high.y};
  }

 private:
  uint4 bits_ = {};
};

// The same for two values.
class Loaded2 {
 public:
  Loaded2() = default;
  ATTNPREP_DEVICE Loaded2(const Floats& from, int i)
      : bits_(from.bf16 ? uint2{Read<uint32_t>(from.data + 2 * i)}
                        : Read<uint2>(from.data + 4 * i)) {}

  ATTNPREP_DEVICE float2 Get(bool bf16) const {
    return bf16 ? UnpackPair<Half::kBf16>(bits_.x) : reinterpret_cast<const float2&>(bits_);
  }

 private:
  uint2 bits_ = {};
};

// The same for one value.
class Loaded1 {
 public:
  Loaded1() = default;
  ATTNPREP_DEVICE Loaded1(const Floats& from, int i)
      : bits_(from.bf16 ? Read<uint16_t>(from.data + 2 * i) : Read<uint32_t>(from.data + 4 * i)) {}

  ATTNPREP_DEVICE float Get(bool bf16) const { return __uint_as_float(bits_ << (bf16 ? 16 : 0)); }

 private:
  uint32_t bits_ = 0;
};

// The angles of four pairs.
struct Angles {
  float4 cos;
  float4 sin;

  // Those of a table's `row` from `first_pair` on. Zeros unless `wanted`.
  ATTNPREP_DEVICE static Angles Load(const Floats& row, int first_pair, bool wanted) {
    Loaded4 cos, sin;
    if (wanted) {
      cos = {row, first_pair};
      sin = {row, kRopeWidth / 2 + first_pair};
    }
    return {cos.Get(row.bf16), sin.Get(row.bf16)};
  }
};

struct Vec8 {
  float v[kVecWidth];

  ATTNPREP_DEVICE static Vec8 Join(float4 a, float4 b) {
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
  }
  ATTNPREP_DEVICE static Vec8 Join(float2 a, float2 b, float2 c, float2 d) {
    return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
  }

  template <Half kHalf = Half::kBf16>
  ATTNPREP_DEVICE static Vec8 Unpack(uint4 bits) {
    return Join(UnpackPair<kHalf>(bits.x), UnpackPair<kHalf>(bits.y), UnpackPair<kHalf>(bits.z),
                UnpackPair<kHalf>(bits.w));
  }

  template <Half kHalf = Half::kBf16>
  ATTNPREP_DEVICE uint4 Pack() const {
    return {PackPair<kHalf>(v[0], v[1]), PackPair<kHalf>(v[2], v[3]), PackPair<kHalf>(v[4], v[5]),
            PackPair<kHalf>(v[6], v[7])};
  }

  ATTNPREP_DEVICE static Vec8 FromE4m3(uint2 bits) {
    const auto pair = [](uint32_t two) {
      return __half22float2(__nv_cvt_fp8x2_to_halfraw2(two, __NV_E4M3));
    };
    return Join(pair(bits.x), pair(bits.x >> 16), pair(bits.y), pair(bits.y >> 16));
  }

  ATTNPREP_DEVICE uint2 ToE4m3() const {
    const auto pair = [&](int i) { return PackE4m3(v[i], v[i + 1]); };
    return {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
  }

  ATTNPREP_DEVICE static Vec8 FromE2m1(uint32_t bits) {
    Vec8 result;
#pragma unroll
    for (int i = 0; i < kVecWidth; ++i) result.v[i] = kernels::FromE2m1(bits >> 4 * i);
    return result;
  }

  ATTNPREP_DEVICE uint32_t ToE2m1() const {
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < kVecWidth; ++i) bits |= uint32_t{kernels::ToE2m1(v[i])} << 4 * i;
    return bits;
  }

  ATTNPREP_DEVICE float Amax() const {
    float amax = fabsf(v[0]);
#pragma unroll
    for (int i = 1; i < kVecWidth; ++i) amax = MaxOrNan(amax, fabsf(v[i]));
    return amax;
  }

  ATTNPREP_DEVICE Vec8 Times(float gain) const {
    Vec8 result;
#pragma unroll
    for (int i = 0; i < kVecWidth; ++i) result.v[i] = v[i] * gain;
    return result;
  }

  ATTNPREP_DEVICE Vec8 Over(const Scale& scale) const {
    if (scale.power_of_two) return Times(scale.Inverse());
    Vec8 result;
#pragma unroll
    for (int i = 0; i < kVecWidth; ++i) result.v[i] = v[i] / scale.value;
    return result;
  }

  // Turns adjacent pairs.
  ATTNPREP_DEVICE void Rotate(const Angles& angles) {
    RotatePair(v[0], v[1], angles.cos.x, angles.sin.x);
    RotatePair(v[2], v[3], angles.cos.y, angles.sin.y);
    RotatePair(v[4], v[5], angles.cos.z, angles.sin.z);
    RotatePair(v[6], v[7], angles.cos.w, angles.sin.w);
  }
};

// Turns the adjacent pairs of eight bf16 values.
ATTNPREP_DEVICE uint4 Rotated(uint4 bf16, const Angles& angles) {
  Vec8 vec = Vec8::Unpack(bf16);
  vec.Rotate(angles);
  return vec.Pack();
}

// This lane's Vec8 of a 64-value rotary part in bf16, rotated if there is a table.
ATTNPREP_DEVICE uint4 Rotated(uint4 packed, const RopeTable& rope, const Angles& angles) {
  return rope.data ? Rotated(packed, angles) : packed;
}

// The same in fp32, rounded to bf16 unless `round_once`.
ATTNPREP_DEVICE Vec8 Rotated(uint4 packed, const RopeTable& rope, const Angles& angles,
                             bool round_once) {
  Vec8 vec = Vec8::Unpack(packed);
  if (rope.data) vec.Rotate(angles);
  return round_once ? vec : Vec8::Unpack(vec.Pack());
}

// Eight bf16 values over a power of two as e2m1, for which Hopper has no instruction. It is
// kernels::ToE2m1 for two values at a time: bf16 has steps of 1 from 128 to 256.
ATTNPREP_DEVICE uint32_t ToE2m1(uint4 bf16, const Scale& scale) {
  const auto both = [](float x) { return AsBf16Pair(__byte_perm(Bits(x), 0, 0x3232)); };  // Exact.
  const __nv_bfloat162 one = both(scale.Inverse()), two = one + one, half = one * both(0.5f);
  const auto codes = [&](uint32_t pair) {
    const __nv_bfloat162 x = AsBf16Pair(pair & ~kPairSigns);
    return PairBits(__hmin2(__hmin2(__hfma2(x, two, both(128)), __hfma2(x, one, both(130))),
                            __hfma2(x, half, both(132))));
  };
  constexpr uint32_t kEvenBytes = 0x6420, kOddBytes = 0x7531;
  const auto four = [&](uint32_t a, uint32_t b) {
    const uint32_t signs = __byte_perm(a, b, kOddBytes) >> 4 & 0x08080808;
    const uint32_t bytes = __byte_perm(codes(a), codes(b), kEvenBytes) | signs;
    return bytes | bytes >> 4;
  };
  return __byte_perm(four(bf16.x, bf16.y), four(bf16.z, bf16.w), kEvenBytes);
}

}  // namespace attnprep::kernels::cuda

#endif  // ATTNPREP_KERNELS_CUDA_VEC8_CUH_
