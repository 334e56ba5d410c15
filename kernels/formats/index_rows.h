// The indexer's keys. Its queries take the same encoding.
#ifndef ATTNPREP_KERNELS_FORMATS_INDEX_ROWS_H_
#define ATTNPREP_KERNELS_FORMATS_INDEX_ROWS_H_

#include "kernels/formats/format.h"

namespace attnprep::kernels {

struct IndexFp8 : Format<IndexFp8> {
  static constexpr PageFormat kId{5};
  static constexpr std::array kWidths = {kIndexWidth};
  static constexpr int kGroup = kIndexWidth, kScales = 1;
  static constexpr bool kScalesApart = true;
  static constexpr bool kTakesHadamard = true, kTakesRoundOnce = true;
};

// Nothing in its bytes tells it from IndexFp8, so the engine states which its card reads.
struct IndexFp8Packed : Format<IndexFp8Packed> {
  static constexpr PageFormat kId{11};
  static constexpr std::array kWidths = {kIndexWidth};
  static constexpr int kGroup = kIndexWidth, kScales = 1;
  using ScaleType = RepeatedUe8m0Scale;
  static constexpr bool kScalesApart = true;
  static constexpr bool kTakesHadamard = true, kTakesRoundOnce = true;
};

struct IndexMxfp4 : Format<IndexMxfp4> {
  static constexpr PageFormat kId{6};
  static constexpr std::array kWidths = {kIndexWidth};
  using Element = E2m1;
  static constexpr int kGroup = 32, kScales = kIndexWidth / kGroup;
  using ScaleType = Ue8m0Scale;
  static constexpr bool kScalesApart = true;
  static constexpr bool kTakesHadamard = true;
};

}  // namespace attnprep::kernels

#endif  // ATTNPREP_KERNELS_FORMATS_INDEX_ROWS_H_
