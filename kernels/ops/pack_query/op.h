// V3.2's and GLM's query, as bf16 or as e4m3 over `scale`. The rotation is optional.
//
//   q_out[t, h] = [q_nope[t, h], rope(q_rope[t, h], positions[t])], or zeros for a padded head
#ifndef ATTNPREP_KERNELS_OPS_PACK_QUERY_OP_H_
#define ATTNPREP_KERNELS_OPS_PACK_QUERY_OP_H_

#include "kernels/common/arguments.h"

namespace attnprep::kernels {

struct PackQuery {
  int32_t tokens;
  int32_t heads;
  int32_t padded_heads;
  bool fp8;
  bool rope_out;    // The output has a rotary part, which is zeros without q_rope.
  bool round_once;  // Only with FP8. It divides by `scale`, where others multiply by `gain`.
  float scale;
  float gain;
  Rows q_nope;
  Rows q_rope;
  Rows q_out;
  Int64s positions;
  RopeTable rope;
  Liveness live;
};

namespace cpu {
void Run(const PackQuery& p, const Context& context);
}
namespace cuda {
int Launch(const PackQuery& p, const LaunchTarget& to);
}

}  // namespace attnprep::kernels

#endif  // ATTNPREP_KERNELS_OPS_PACK_QUERY_OP_H_
