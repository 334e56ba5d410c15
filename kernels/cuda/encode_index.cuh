// Index rows into page formats. All lanes of the warp call these together.
#ifndef ATTNPREP_KERNELS_CUDA_ENCODE_INDEX_CUH_
#define ATTNPREP_KERNELS_CUDA_ENCODE_INDEX_CUH_

#include "kernels/cuda/warp_index_row.cuh"
#include "kernels/formats/pages.h"

namespace attnprep::kernels::cuda {

struct Quantized {
  float scale;  // 1 if the row has several.
  bool finite;
};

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

// In these, only a `live` row is written. `to.scales` may be null if the row has one scale.
template <typename F>
ATTNPREP_DEVICE Quantized EncodeWithOneScale(const IndexRow& row, float amax, ScaleRule rule,
                                             RowAddress to, bool live) {
  static_assert(F::IsE4m3() && F::kGroup == kIndexWidth);
  const Scale scale = F::ScaleFor(rule, amax);
  if (live) {
    row.Over(scale).StoreE4m3(to.values);
    if (to.scales && IndexRow::Place() == 0) Write(F::ScaleAt(to, 0), F::StoredScale(scale, 0));
  }
  return {scale.value, IsFinite(amax)};
}

template <typename F>
ATTNPREP_DEVICE Quantized Encode(const IndexRow::Packed& row, ScaleRule rule, RowAddress to,
                                 bool live) {
  const float2 amax = AmaxOfHalves<Min(F::kGroup / kVecWidth, IndexRow::kLanes)>(row);
  if constexpr (F::kScales == 1) {
    return EncodeWithOneScale<F>(row.Unpack(), MaxOrNan(amax.x, amax.y), rule, to, live);
  } else {
    static_assert(std::is_same_v<typename F::Element, E2m1>);
    if (live) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int column = IndexRow::Column(half);
        const Scale scale = F::ScaleFor(rule, half ? amax.y : amax.x);
        Write(F::ElementAt(to, column), ToE2m1(row.halves[half], scale));
        if (F::StartsScale(column)) Write(F::ScaleAt(to, column), F::StoredScale(scale, column));
      }
    }
    return {1, AllOver<IndexRow::kLanes>(IsFinite(MaxOrNan(amax.x, amax.y)))};
  }
}

ATTNPREP_DEVICE float AmaxOf(const IndexRow& row) {
  return MaxOver<IndexRow::kLanes>(row.LaneAmax());
}

// These are as for an IndexRow.
template <typename F>
ATTNPREP_DEVICE Quantized EncodeWithOneScale(WarpIndexRow row, float amax, ScaleRule rule,
                                             RowAddress to, bool live) {
  static_assert(F::IsE4m3() && F::kGroup == kIndexWidth);
  const Scale scale = F::ScaleFor(rule, amax);
  row = scale.power_of_two ? row.Times(scale.Inverse())
                           : WarpIndexRow::Make([&](int i) { return row.v[i] / scale.value; });
  const uint32_t bytes = PackE4m3(row.v[0], row.v[1]) | PackE4m3(row.v[2], row.v[3]) << 16;
  if (live) Write(F::ElementAt(to, WarpIndexRow::Column()), bytes);
  if (live & (to.scales != nullptr) & (Lane() == 0))
    Write(F::ScaleAt(to, 0), F::StoredScale(scale, 0));
  return {scale.value, IsFinite(amax)};
}

template <typename F>
ATTNPREP_DEVICE Quantized Encode(uint2 packed, ScaleRule rule, RowAddress to, bool live) {
  const float amax = AmaxOfPair(LargerMagnitudes(packed.x, packed.y));
  const float row_amax = MaxOverWarp(amax);
  if constexpr (F::kScales == 1) {
    return EncodeWithOneScale<F>(WarpIndexRow::Unpack(packed), row_amax, rule, to, live);
  } else {
    static_assert(std::is_same_v<typename F::Element, E2m1>);
    const int column = WarpIndexRow::Column();
    const Scale scale = F::ScaleFor(rule, MaxOver<F::kGroup / 4>(amax));
    if (live) Write<uint16_t>(F::ElementAt(to, column), ToE2m1({packed.x, packed.y, 0, 0}, scale));
    if (live && F::StartsScale(column))
      Write(F::ScaleAt(to, column), F::StoredScale(scale, column));
    return {1, IsFinite(row_amax)};
  }
}

ATTNPREP_DEVICE float AmaxOf(const WarpIndexRow& row) { return MaxOverWarp(row.LaneAmax()); }

// These two take either way to spread a row. This one applies the encoding's Hadamard rotation to
// bf16 values, and quantizes.
template <typename Packed>
ATTNPREP_DEVICE Quantized StoreIndex(Packed row, const Encoding& encoding, RowAddress to,
                                     bool live) {
  if (encoding.hadamard) row = Hadamard(row);
  Quantized result = {};
  IndexFormats::Visit(encoding.format,
                      [&]<typename F>(F) { result = Encode<F>(row, encoding.rule, to, live); });
  return result;
}

// For an encoding that rounds once.
template <typename Row>
ATTNPREP_DEVICE Quantized StoreUnrounded(const Row& row, const Encoding& encoding, RowAddress to,
                                         bool live) {
  Quantized result = {};
  IndexFormats::Visit(encoding.format, [&]<typename F>(F) {
    if constexpr (F::kTakesRoundOnce)
      result = EncodeWithOneScale<F>(row, AmaxOf(row), encoding.rule, to, live);
  });
  return result;
}

ATTNPREP_DEVICE Quantized StoreRotated(const IndexRow::Packed& row, const IndexRotation& rotation,
                                       const Encoding& encoding, RowAddress to, bool live) {
  return encoding.round_once ? StoreUnrounded(rotation.Unrounded(row), encoding, to, live)
                             : StoreIndex(rotation.Apply(row), encoding, to, live);
}

ATTNPREP_DEVICE Quantized StoreRotated(WarpIndexRow row, const WarpIndexRotation& rotation,
                                       const Encoding& encoding, RowAddress to, bool live) {
  row = rotation.Apply(row);
  return encoding.round_once ? StoreUnrounded(row, encoding, to, live)
                             : StoreIndex(row.Pack(), encoding, to, live);
}

ATTNPREP_DEVICE Quantized StoreRotated(uint2 packed, const WarpIndexRotation& rotation,
                                       const Encoding& encoding, RowAddress to, bool live) {
  return StoreRotated(WarpIndexRow::Unpack(packed), rotation, encoding, to, live);
}

}  // namespace attnprep::kernels::cuda

#endif  // ATTNPREP_KERNELS_CUDA_ENCODE_INDEX_CUH_
