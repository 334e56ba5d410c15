// Rows into page formats. All lanes of the warp call these together.
#ifndef ATTNPREP_KERNELS_CUDA_ENCODE_CUH_
#define ATTNPREP_KERNELS_CUDA_ENCODE_CUH_

#include "kernels/cuda/row.cuh"
#include "kernels/formats/pages.h"

namespace attnprep::kernels::cuda {

ATTNPREP_DEVICE void StoreKv584(KvRow row, ScaleRule rule, RowAddress to) {
  row.Round();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Vec8& vec = row.halves[half];
    const int column = KvRow::Column(half);
    const Scale scale =
        Scale::PowerOfTwoForE4m3(rule, MaxOver<Kv584::kGroup / kVecWidth>(vec.Amax()));
    const bool quantized = column < Kv584::kQuantized;
    if (quantized) {
      Write(to.values + column, vec.Times(scale.Inverse()).ToE4m3());
    } else {
      Write(to.values + 2 * column - Kv584::kQuantized, vec.Pack());
    }
    if (column % Kv584::kGroup == 0) {
      Write<uint8_t>(to.scales + column / Kv584::kGroup, quantized ? scale.Ue8m0() : 0);
    }
  }
}

// V4's formats. Plain FP8 takes the values as they are; the others round them to bf16 first.
ATTNPREP_DEVICE void StoreV4Kv(KvRow row, const Encoding& encoding, float fp8_gain, RowAddress to) {
  if (encoding.format == PageFormat::kKv584) return StoreKv584(row, encoding.rule, to);
  if (encoding.format == PageFormat::kBf16) return row.Pack().Store(to.values);
  row.Multiply(fp8_gain);
  row.StoreE4m3(to.values);
}

// V3.2's and GLM's formats. The first lanes hold `rotary`.
ATTNPREP_DEVICE void StoreLatent(const KvRow& row, const Vec8& rotary, const Pages& pages,
                                 float kv_scale, std::byte* to) {
  const bool has_rotary = Lane() < KvRow::kRopeLanes && pages.width > kKvWidth;
  const int rotary_column = Lane() * kVecWidth;
  if (pages.encoding.format == PageFormat::kKv656) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int column = KvRow::Column(half);
      const Scale scale = Scale::ForE4m3(
          pages.encoding.rule, MaxOver<Kv656::kGroup / kVecWidth>(row.halves[half].Amax()));
      Write(to + column, row.halves[half].Over(scale).ToE4m3());
      if (column % Kv656::kGroup == 0)
        Write(to + Kv656::kScalesAt + column / Kv656::kGroup * 4, scale.value);
    }
    if (has_rotary) Write(to + Kv656::kRopeAt + 2 * rotary_column, rotary.Pack());
  } else if (pages.encoding.format == PageFormat::kBf16) {
    row.Pack().Store(to);
    if (has_rotary) Write(to + 2 * (kKvWidth + rotary_column), rotary.Pack());
  } else {
    const Scale scale = {kv_scale, kv_scale == 1};
    row.Over(scale).StoreE4m3(to);
    if (has_rotary) Write(to + kKvWidth + rotary_column, rotary.Over(scale).ToE4m3());
  }
}

struct Quantized {
  float scale;  // 1 for MXFP4.
  bool finite;
};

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

// The largest magnitude of either half of the row, over each kLanes lanes.
template <int kLanes>
ATTNPREP_DEVICE float2 AmaxOfHalves(const IndexRow::Packed& row) {
  const uint32_t low = LargestMagnitudes(row.halves[0]), high = LargestMagnitudes(row.halves[1]);
  uint32_t both = LargerMagnitudes(__byte_perm(low, high, 0x5410), __byte_perm(low, high, 0x7632));
#pragma unroll
  for (int lanes = 1; lanes < kLanes; lanes *= 2)
    both = LargerMagnitudes(both, __shfl_xor_sync(kAllLanes, both, lanes));
  const float2 amax = UnpackPair<Half::kBf16>(both);
  return {fabsf(amax.x), fabsf(amax.y)};
}

ATTNPREP_DEVICE Quantized StoreIndexFp8(const IndexRow& row, float amax, ScaleRule rule,
                                        RowAddress to, bool live) {
  const Scale scale = Scale::ForE4m3(rule, amax);
  if (live) {
    row.Over(scale).StoreE4m3(to.values);
    if (to.scales && IndexRow::Place() == 0) Write(to.scales, scale.value);
  }
  return {scale.value, IsFinite(amax)};
}

ATTNPREP_DEVICE Quantized StoreIndexMxfp4(const IndexRow::Packed& row, RowAddress to, bool live) {
  const float2 amax = AmaxOfHalves<kMxGroup / kVecWidth>(row);
  if (live) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int column = IndexRow::Column(half);
      const Scale scale = Scale::ForE2m1(half ? amax.y : amax.x);
      Write(to.values + column / 2, ToE2m1(row.halves[half], scale));
      if (column % kMxGroup == 0) Write(to.scales + column / kMxGroup, scale.Ue8m0());
    }
  }
  return {1, AllOver<IndexRow::kLanes>(IsFinite(MaxOrNan(amax.x, amax.y)))};
}

// Applies the encoding's Hadamard rotation and quantizes. Only a `live` row is written.
// `to.scales` may be null for FP8.
ATTNPREP_DEVICE Quantized StoreIndex(IndexRow::Packed row, const Encoding& encoding, RowAddress to,
                                     bool live) {
  if (encoding.hadamard) row = Hadamard(row);
  if (encoding.format != PageFormat::kIndexFp8) return StoreIndexMxfp4(row, to, live);
  const float2 amax = AmaxOfHalves<IndexRow::kLanes>(row);
  return StoreIndexFp8(row.Unpack(), MaxOrNan(amax.x, amax.y), encoding.rule, to, live);
}

// The same after `rotation`.
ATTNPREP_DEVICE Quantized StoreRotated(const IndexRow::Packed& packed,
                                       const IndexRotation& rotation, const Encoding& encoding,
                                       RowAddress to, bool live) {
  if (!encoding.round_once) return StoreIndex(rotation.Apply(packed), encoding, to, live);
  const IndexRow row = rotation.Unrounded(packed);
  return StoreIndexFp8(row, MaxOver<IndexRow::kLanes>(row.LaneAmax()), encoding.rule, to, live);
}

}  // namespace attnprep::kernels::cuda

#endif  // ATTNPREP_KERNELS_CUDA_ENCODE_CUH_
