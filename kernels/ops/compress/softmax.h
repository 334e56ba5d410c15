// The running softmax of one channel.
#ifndef ATTNPREP_KERNELS_OPS_COMPRESS_SOFTMAX_H_
#define ATTNPREP_KERNELS_OPS_COMPRESS_SOFTMAX_H_

#include <cfloat>
#include <numbers>

#include "kernels/common/arguments.h"

namespace attnprep::kernels {

// One channel's softmax-weighted mean over the members so far. The online state holds `max`, `sum`
// and `total` of all channels, one array after the other.
struct Pooling {
  float max;
  float sum;    // Of exp(score - max).
  float total;  // Of exp(score - max) * value.

  // Not -inf, so that a member with that score gets weight 0 and not NaN.
  ATTNPREP_HD static Pooling Empty() { return {-FLT_MAX, 0, 0}; }

  // `state` points at the channel's place in a row of online state.
  ATTNPREP_HD static Pooling Load(const float* state) {
    return {state[0], state[kKvWidth], state[2 * kKvWidth]};
  }
  ATTNPREP_HD void Save(float* state) const {
    state[0] = max;
    state[kKvWidth] = sum;
    state[2 * kKvWidth] = total;
  }

  ATTNPREP_HD static float Exp(float x) {
#ifdef __CUDA_ARCH__
    // A weight below 2^-126 may as well be 0, which saves __expf's three instructions for it.
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * std::numbers::log2e_v<float>));
    return x;
#else
    return expf(x);
#endif
  }

  ATTNPREP_HD void Raise(float new_max) {
    const float shrink = Exp(max - new_max);
    *this = {new_max, sum * shrink, total * shrink};
  }

  // The same as Add to an empty one.
  template <int kMembers>
  ATTNPREP_HD static Pooling Of(const float (&scores)[kMembers], const float (&values)[kMembers]) {
    Pooling pooling = {Empty().MaxWith(scores), 0, 0};
    pooling.Accumulate(scores, values);
    return pooling;
  }

  template <int kMembers>
  ATTNPREP_HD void Add(const float (&scores)[kMembers], const float (&values)[kMembers]) {
    Raise(MaxWith(scores));
    Accumulate(scores, values);
  }

  template <int kParts>
  ATTNPREP_HD void Merge(const Pooling (&parts)[kParts]) {
    float new_max = max;
    for (const Pooling& part : parts) new_max = fmaxf(new_max, part.max);
    Raise(new_max);
    for (const Pooling& part : parts) {
      const float shrink = Exp(part.max - max);
      sum = fmaf(shrink, part.sum, sum);
      total = fmaf(shrink, part.total, total);
    }
  }

  ATTNPREP_HD float Mean() const {
#ifdef __CUDA_ARCH__
    // Within two units in the last place. As `sum` is 1 to 128, it needs no scaling.
    float inverse;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(sum));
    return total * inverse;
#else
    return total / sum;
#endif
  }

 private:
  template <int kMembers>
  ATTNPREP_HD float MaxWith(const float (&scores)[kMembers]) const {
    float new_max = max;
    for (float score : scores) new_max = fmaxf(new_max, score);
    return new_max;
  }

  template <int kMembers>
  ATTNPREP_HD void Accumulate(const float (&scores)[kMembers], const float (&values)[kMembers]) {
    for (int j = 0; j < kMembers; ++j) {
      const float weight = Exp(scores[j] - max);
      sum += weight;
      total = fmaf(weight, values[j], total);
    }
  }
};

}  // namespace attnprep::kernels

#endif  // ATTNPREP_KERNELS_OPS_COMPRESS_SOFTMAX_H_
