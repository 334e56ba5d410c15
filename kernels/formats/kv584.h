#ifndef ATTNPREP_KERNELS_FORMATS_KV584_H_
#define ATTNPREP_KERNELS_FORMATS_KV584_H_

#include "kernels/formats/format.h"

namespace attnprep::kernels {

// V4's KV. The rotary part stays in 16 bits.
struct Kv584 : Format<Kv584> {
  static constexpr PageFormat kId{1};
  static constexpr std::array kWidths = {kKvWidth};
  static constexpr int kQuantized = kKvWidth - kRopeWidth, kGroup = 64, kScales = 8;
  using ScaleType = Ue8m0Scale;
  static constexpr bool kScalesApart = true;
  static constexpr bool kPagesInRows = true;  // FlashMLA does.
};
static_assert(Kv584::SizeOfRow(kKvWidth).values + Kv584::ScaleBytes() == 584);

}  // namespace attnprep::kernels

#endif  // ATTNPREP_KERNELS_FORMATS_KV584_H_
