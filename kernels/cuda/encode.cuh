// KV rows into page formats. All lanes of the warp call these together.
#ifndef ATTNPREP_KERNELS_CUDA_ENCODE_CUH_
#define ATTNPREP_KERNELS_CUDA_ENCODE_CUH_

#include "kernels/cuda/row.cuh"
#include "kernels/formats/pages.h"

namespace attnprep::kernels::cuda {

// Stores values that have their scale applied, or need none. Lanes may call it alone.
template <typename F>
ATTNPREP_DEVICE void StoreScaled(const Vec8& plain, const Vec8& scaled, int column, RowAddress to) {
  if constexpr (!F::IsE4m3()) {
    static_assert(std::is_same_v<typename F::Element, E2m1> && F::kQuantized == kKvWidth);
    Write(F::ElementAt(to, column), scaled.ToE2m1());
  } else if (column < F::kQuantized) {
    Write(F::ElementAt(to, column), scaled.ToE4m3());
  } else {
    Write(F::TailAt(to, column), plain.Pack());
  }
}

// `view_scaled(vec)` applies the view's scale, for the formats that have one.
template <typename F, typename ViewScaled>
ATTNPREP_DEVICE void Encode(const KvRow& row, ScaleRule rule, ViewScaled view_scaled,
                            RowAddress to) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Vec8& vec = row.halves[half];
    const int column = KvRow::Column(half);
    if constexpr (F::HasGroups()) {
      const Scale scale = F::ScaleFor(rule, MaxOver<F::kGroup / kVecWidth>(vec.Amax()));
      StoreScaled<F>(vec, vec.Over(scale), column, to);
      if (F::StartsScale(column)) Write(F::ScaleAt(to, column), F::StoredScale(scale, column));
    } else {
      StoreScaled<F>(vec, view_scaled(vec), column, to);
    }
  }
}

// Groups are quantized from bf16.
ATTNPREP_DEVICE void StoreWindowRow(KvRow row, const Encoding& encoding, float view_gain,
                                    RowAddress to) {
  WindowFormats::Visit(encoding.format, [&]<typename F>(F) {
    if (F::HasGroups()) row.Round();
    Encode<F>(row, encoding.rule, [&](const Vec8& vec) { return vec.Times(view_gain); }, to);
  });
}

ATTNPREP_DEVICE Vec8 OverViewScale(const Vec8& vec, float scale) {
  return vec.Over({scale, scale == 1});
}

ATTNPREP_DEVICE void StoreLatent(const KvRow& row, const Encoding& encoding, float view_scale,
                                 RowAddress to) {
  const auto view_scaled = [&](const Vec8& vec) { return OverViewScale(vec, view_scale); };
  LatentFormats::Visit(encoding.format,
                       [&]<typename F>(F) { Encode<F>(row, encoding.rule, view_scaled, to); });
}

// What follows the latent. Only the first lanes, which hold it, call this.
ATTNPREP_DEVICE void StoreRotary(const Vec8& rotary, const Encoding& encoding, float view_scale,
                                 RowAddress to) {
  LatentFormats::Visit(encoding.format, [&]<typename F>(F) {
    static_assert(!F::HasGroups() || F::kQuantized <= kKvWidth);
    StoreScaled<F>(rotary, OverViewScale(rotary, view_scale), kKvWidth + Lane() * kVecWidth, to);
  });
}

}  // namespace attnprep::kernels::cuda

#endif  // ATTNPREP_KERNELS_CUDA_ENCODE_CUH_
