#ifndef ATTNPREP_KERNELS_FORMATS_KV288_H_
#define ATTNPREP_KERNELS_FORMATS_KV288_H_

#include "kernels/formats/format.h"

namespace attnprep::kernels {

// V4.1's compressed KV on sm_100, in four bits.
struct Kv288 : Format<Kv288> {
  static constexpr PageFormat kId{10};
  static constexpr std::array kWidths = {kKvWidth};
  using Element = E2m1;
  static constexpr int kQuantized = kKvWidth, kGroup = 16, kScales = kKvWidth / kGroup;
  using ScaleType = E4m3Scale;
  static constexpr bool kPagesInRows = true;
};
static_assert(Kv288::SizeOfRow(kKvWidth).values == 288);

}  // namespace attnprep::kernels

#endif  // ATTNPREP_KERNELS_FORMATS_KV288_H_
