// After V4's attention, whose values were the rotated keys:
//
//   y = rope(attention[t, h], positions[t]) with the sines negated, and not rounded
//   values[h / group_heads, t, h % group_heads] = e4m3(y / scale), or else bf16(y)
//
// Each `scale_group` neighbouring values of y have a power of two for a scale.
#ifndef ATTNPREP_KERNELS_OPS_UNROTATE_OUTPUT_OP_H_
#define ATTNPREP_KERNELS_OPS_UNROTATE_OUTPUT_OP_H_

#include "kernels/common/arguments.h"

namespace attnprep::kernels {

struct UnrotateOutput {
  static constexpr int32_t kTokenMultiple = 4;  // Of the scales' last axis.

  int32_t tokens;
  int32_t heads;
  Divisor group_heads;
  int32_t scale_group;  // 128 or 32; 0 for bf16.
  bool packed_scales;   // Four UE8M0 bytes in a word, and not one fp32.
  Rows attention;
  Rows values;
  Rows scales;
  Int64s positions;
  RopeTable rope;
  Liveness live;

  ATTNPREP_HD static Scale ScaleFor(float amax) {
    return Scale::PowerOfTwoForE4m3(ScaleRule::kPow2Tiny, amax);
  }

  ATTNPREP_HD std::byte* ValuesAt(int32_t t, int32_t head) const {
    const uint32_t head_bytes = scale_group != 0 ? kKvWidth : 2 * kKvWidth;
    return values.At(group_heads.Quotient(head), t) + group_heads.Remainder(head) * head_bytes;
  }

  // Stores the scale of the head's `part`-th group. The last token also zeroes the padding after
  // it.
  ATTNPREP_HD void StoreScale(int32_t t, int32_t head, int32_t part, const Scale& scale) const {
    const uint32_t k = group_heads.Remainder(head) * (scale_group == 128 ? 4 : 16) + part;
    float* words = scales.At<float>(group_heads.Quotient(head), packed_scales ? k / 4 : k) + t;
    const int32_t padding = t + 1 < tokens ? 0 : ~t & (kTokenMultiple - 1);
    for (int32_t u = 0; u < kTokenMultiple; ++u) {
      if (u > padding) break;
      if (packed_scales) {
        reinterpret_cast<uint8_t*>(words + u)[k % 4] = u == 0 ? scale.Ue8m0() : 0;
      } else {
        words[u] = u == 0 ? scale.value : 0;
      }
    }
  }
};

namespace cpu {
void Run(const UnrotateOutput& p, const Context& context);
}
namespace cuda {
int Launch(const UnrotateOutput& p, const LaunchTarget& to);
}

}  // namespace attnprep::kernels

#endif  // ATTNPREP_KERNELS_OPS_UNROTATE_OUTPUT_OP_H_
