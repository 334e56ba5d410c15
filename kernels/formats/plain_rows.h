// KV rows without scales of their own.
#ifndef ATTNPREP_KERNELS_FORMATS_PLAIN_ROWS_H_
#define ATTNPREP_KERNELS_FORMATS_PLAIN_ROWS_H_

#include "kernels/formats/format.h"

namespace attnprep::kernels {

struct Bf16Rows : Format<Bf16Rows> {
  static constexpr PageFormat kId{3};
  static constexpr std::array kWidths = {kKvWidth, kKvWidth + kRopeWidth};
  static constexpr int kQuantized = 0;
  static constexpr bool kTakesRoundOnce = true;
};

struct Fp8Rows : Format<Fp8Rows> {
  static constexpr PageFormat kId{4};
  static constexpr std::array kWidths = {kKvWidth, kKvWidth + kRopeWidth};
  static constexpr bool kViewScale = true;
  static constexpr bool kTakesRoundOnce = true;
};

}  // namespace attnprep::kernels

#endif  // ATTNPREP_KERNELS_FORMATS_PLAIN_ROWS_H_
