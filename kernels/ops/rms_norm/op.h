// y[t] = bf16(x[t] * rsqrt(mean(x[t]^2) + eps) * weight)
//
// out is y, or for an FP8 product e4m3(y / scale), with a power of two for each group of values.
#ifndef ATTNPREP_KERNELS_OPS_RMS_NORM_OP_H_
#define ATTNPREP_KERNELS_OPS_RMS_NORM_OP_H_

#include "kernels/common/arguments.h"

namespace attnprep::kernels {

struct RmsNorm {
  static constexpr int kMaxWidth = 2048;

  // As the contract's, which gives the shapes.
  enum class ScaleLayout : uint8_t { kNone, kFp32, kPacked, kMxfp8 };

  int32_t tokens;
  int32_t width;
  Rows x;
  Norm norm;
  Rows out;
  ScaleLayout layout;
  // The scales reach this far, and are zeros beyond `tokens` and `width`.
  int32_t padded_tokens;
  int32_t padded_width;
  Rows scales;

  ATTNPREP_HD int32_t group() const { return layout == ScaleLayout::kMxfp8 ? 32 : 128; }

  ATTNPREP_HD static Scale ScaleFor(float amax) {
    return Scale::PowerOfTwoForE4m3(ScaleRule::kPow2Tiny, amax);
  }

  // For the group that begins at `column`.
  ATTNPREP_HD void StoreScale(uint32_t t, uint32_t column, Scale scale) const {
    if (t >= static_cast<uint32_t>(tokens) || column >= static_cast<uint32_t>(width)) scale = {};
    if (layout == ScaleLayout::kFp32) {
      scales.At<float>(column / 128)[t] = scale.value;
    } else if (layout == ScaleLayout::kPacked) {
      scales.At<uint8_t>(column / 512)[4 * t + column / 128 % 4] = scale.Ue8m0();
    } else {
      scales.At<uint8_t>(t / 128, column / 128)[t % 32 * 16 + t % 128 / 32 * 4 + column / 32 % 4] =
          scale.Ue8m0();
    }
  }
};

namespace cpu {
void Run(const RmsNorm& p, const Context& context);
}
namespace cuda {
int Launch(const RmsNorm& p, const LaunchTarget& to);
}

}  // namespace attnprep::kernels

#endif  // ATTNPREP_KERNELS_OPS_RMS_NORM_OP_H_
