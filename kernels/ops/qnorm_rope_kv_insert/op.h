// V4's query and window. The rotation is of the last 64 values. V4.1's query has no norm.
//
//   q_out[t, h]     = rope(rms(q[t, h]), positions[t]), or zeros for a padded head
//   pages[slots[t]] = rope(kv[t], positions[t]), after bf16(rms(kv[t]) * weight) if there is one
#ifndef ATTNPREP_KERNELS_OPS_QNORM_ROPE_KV_INSERT_OP_H_
#define ATTNPREP_KERNELS_OPS_QNORM_ROPE_KV_INSERT_OP_H_

#include "kernels/common/arguments.h"
#include "kernels/formats/pages.h"

namespace attnprep::kernels {

struct QNormRopeKvInsert {
  int32_t tokens;
  int32_t heads;
  int32_t padded_heads;  // 0 without a query.
  Half half;
  Rows q;
  Rows q_out;
  Int64s positions;
  RopeTable rope;
  float eps;
  float q_gain;   // For an FP8 view.
  float kv_gain;  // Likewise.
  Rows kv;
  Int64s slots;  // Empty without KV.
  Floats kv_norm_weight;
  Pages pages;
  bool has_kv;
  bool skip_q_norm;
  bool has_valid;  // Only without KV.
  Liveness valid;

  ATTNPREP_HD bool fp8() const { return pages.encoding.format == Fp8Rows::kId; }
  // The query's other values are then neither read nor written, unless its position is bad.
  ATTNPREP_HD bool only_turns_tails() const {
    return skip_q_norm && q.data == q_out.data && heads == padded_heads;
  }
  // Only the faults of a query ask, here and in the other operations.
  ATTNPREP_HD bool live(int32_t t) const {
    return has_valid ? valid(t) : !has_kv || slots.Or(t, kNone) >= 0;
  }
  ATTNPREP_HD void Conclude(const Context& context) const { pages.guard.Sign(slots, context); }
};

namespace cpu {
void Run(const QNormRopeKvInsert& p, const Context& context);
}
namespace cuda {
int Launch(const QNormRopeKvInsert& p, const LaunchTarget& to);
}

}  // namespace attnprep::kernels

#endif  // ATTNPREP_KERNELS_OPS_QNORM_ROPE_KV_INSERT_OP_H_
