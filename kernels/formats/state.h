// Compressors' state, and the engine's own.
#ifndef ATTNPREP_KERNELS_FORMATS_STATE_H_
#define ATTNPREP_KERNELS_FORMATS_STATE_H_

#include "kernels/formats/format.h"

namespace attnprep::kernels {

// A token's inputs in fp32.
struct SavedInputs : Format<SavedInputs> {
  static constexpr PageFormat kId{7};
  static constexpr std::array kWidths = {4 * kKvWidth, 2 * kKvWidth, 4 * kIndexWidth,
                                         2 * kIndexWidth};
  static constexpr bool kDefaultWidth = false;
  struct Element {
    static constexpr int kBits = 32;
  };
};

// The running softmax after a token: three arrays of fp32.
struct OnlineState : Format<OnlineState> {
  static constexpr PageFormat kId{8};
  static constexpr std::array kWidths = {kKvWidth};
  struct Element {
    static constexpr int kBits = 3 * 32;
  };
};

// Bytes that no operation here reads or writes, but to move them.
struct OpaqueRows : Format<OpaqueRows> {
  static constexpr PageFormat kId{12};
  static constexpr std::array kWidths = {16};
  static constexpr int kMostMultiple = 1 << 24;
  static constexpr bool kDefaultWidth = false;
  static constexpr RowSize SizeOfRow(int width) { return {width, 0}; }
};

}  // namespace attnprep::kernels

#endif  // ATTNPREP_KERNELS_FORMATS_STATE_H_
