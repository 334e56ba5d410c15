// V4's compressors. Each `ratio` tokens yield a row, pooled channel by channel from the group's
// members j. With ratio 4 those include the four tokens before the group.
//
//   z               = sum_j softmax_j(score_j + ape_j) * value_j
//   pages[slots[t]] = rope(rms(z) * weight, position of the group's first token)
//
// Members from earlier steps come from the state, to which this step's are saved.
#ifndef ATTNPREP_KERNELS_OPS_COMPRESS_OP_H_
#define ATTNPREP_KERNELS_OPS_COMPRESS_OP_H_

#include "kernels/ops/compress/groups.h"
#include "kernels/ops/compress/softmax.h"

namespace attnprep::kernels {

// A saved row is a copy of the token's kv_score row.
struct Compress {
  Groups groups;
  Rows kv_score;
  const float* ape;
  bool ape_by_member;
  Norm norm;
  RopeTable rope;
  float kv_gain;  // For an FP8 view.
  Pages pages;

  ATTNPREP_HD int32_t members() const { return groups.overlap ? 2 * groups.ratio : groups.ratio; }

  struct Member {
    const float* row;  // Null if there is none, or if it is not wanted.
    int32_t slot;      // As Groups::Saved gives it.
  };

  // The kv_score row of the token `back` positions before `token`.
  ATTNPREP_HD Member MemberOf(const Groups::Token& token, int32_t back, bool wanted = true) const {
    const bool in_step = groups.InStep(token, -back) & wanted;
    return MemberAt(token.t - back, in_step, groups.Saved(token, back, wanted & !in_step));
  }
  ATTNPREP_HD Member MemberAt(int32_t t, bool in_step, int32_t slot) const {
    return {in_step ? kv_score.At<float>(t) : groups.StateAt(slot), slot};
  }

  ATTNPREP_HD void Conclude(const Context& context) const {
    pages.guard.Sign(groups.slots, context);
  }

  // The row of `ape` for member `j` of a ratio-4 group, counted from the oldest. Rows are as wide
  // as the view's. For ratio 128 it is row j.
  ATTNPREP_HD int32_t ApeRow(int32_t j) const { return ape_by_member ? j : j % 4 * 2 + j / 4; }
};

namespace cpu {
void Run(const Compress& p, const Context& context);
}
namespace cuda {
int Launch(const Compress& p, const LaunchTarget& to);
}

}  // namespace attnprep::kernels

#endif  // ATTNPREP_KERNELS_OPS_COMPRESS_OP_H_
