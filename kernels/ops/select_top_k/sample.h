// The groups of four scores from which the GPU guesses how good the best of a long row are.
#ifndef ATTNPREP_KERNELS_OPS_SELECT_TOP_K_SAMPLE_H_
#define ATTNPREP_KERNELS_OPS_SELECT_TOP_K_SAMPLE_H_

#include "kernels/common/arguments.h"

namespace attnprep::kernels {

class Sample {
 public:
  static constexpr uint32_t kLeast = 256, kMost = 1536;

  // Of a row of more than kMost groups and at most 2^24. It leaves out the first and the last.
  ATTNPREP_HD explicit Sample(uint32_t groups)
      : size_(groups / 32 < kLeast ? kLeast : Min(groups / 32, kMost)),
        step_(((groups - 2) << 8) / size_) {}

  ATTNPREP_HD uint32_t size() const { return size_; }
  // The row's groups for each of the sample's.
  ATTNPREP_HD float step() const { return step_ * 0x1p-8f; }

  // They are at uneven distances, in case the scores have a period.
  ATTNPREP_HD uint32_t Group(uint32_t i) const {
    return 1 + (uint64_t{i << 16 | i * 0x9E3779B9 >> 16} * step_ >> 24);
  }

 private:
  uint32_t size_;
  uint32_t step_;  // With 8 bits of fraction.
};

}  // namespace attnprep::kernels

#endif  // ATTNPREP_KERNELS_OPS_SELECT_TOP_K_SAMPLE_H_
