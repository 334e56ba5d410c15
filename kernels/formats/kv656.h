#ifndef ATTNPREP_KERNELS_FORMATS_KV656_H_
#define ATTNPREP_KERNELS_FORMATS_KV656_H_

#include "kernels/formats/format.h"

namespace attnprep::kernels {

// V3.2's and GLM's KV: the latent, its scales, and the rotary part in 16 bits.
struct Kv656 : Format<Kv656> {
  static constexpr PageFormat kId{2};
  static constexpr std::array kWidths = {kKvWidth + kRopeWidth};
  static constexpr int kQuantized = kKvWidth, kGroup = 128, kScales = 4;
  static constexpr ScaleRule kDefaultRule = ScaleRule::kPow2Scale;
  static constexpr bool kTakesRoundOnce = true;
};
static_assert(Kv656::SizeOfRow(kKvWidth + kRopeWidth).values == 656);

}  // namespace attnprep::kernels

#endif  // ATTNPREP_KERNELS_FORMATS_KV656_H_
