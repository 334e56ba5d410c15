#ifndef ATTNPREP_KERNELS_FORMATS_KV528_H_
#define ATTNPREP_KERNELS_FORMATS_KV528_H_

#include "kernels/formats/format.h"

namespace attnprep::kernels {

// V4.1's KV on sm_100. The rotary part is quantized too.
struct Kv528 : Format<Kv528> {
  static constexpr PageFormat kId{9};
  static constexpr std::array kWidths = {kKvWidth};
  static constexpr int kQuantized = kKvWidth, kGroup = 32, kScales = kKvWidth / kGroup;
  using ScaleType = Ue8m0Scale;
  static constexpr bool kPagesInRows = true;
};
static_assert(Kv528::SizeOfRow(kKvWidth).values == 528);

}  // namespace attnprep::kernels

#endif  // ATTNPREP_KERNELS_FORMATS_KV528_H_
