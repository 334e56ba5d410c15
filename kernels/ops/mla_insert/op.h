// V3.2's and GLM's KV. The norm and the rotation are optional.
//
//   pages[slots[t]] = [rms(latent[t]) * weight, rope(k_rope[t], positions[t])]
#ifndef ATTNPREP_KERNELS_OPS_MLA_INSERT_OP_H_
#define ATTNPREP_KERNELS_OPS_MLA_INSERT_OP_H_

#include "kernels/common/arguments.h"
#include "kernels/formats/pages.h"

namespace attnprep::kernels {

struct MlaInsert {
  int32_t tokens;  // Those with slots, or all if there is an output.
  Rows latent;
  Rows k_rope;  // May be absent.
  Int64s slots;
  Int64s positions;
  RopeTable rope;
  Norm norm;
  float kv_scale;
  Pages pages;
  Rows latent_out;  // May be absent.
  Rows k_rope_out;  // Likewise.

  ATTNPREP_HD void Conclude(const Context& context) const { pages.guard.Sign(slots, context); }
};

namespace cpu {
void Run(const MlaInsert& p, const Context& context);
}
namespace cuda {
int Launch(const MlaInsert& p, const LaunchTarget& to);
}

}  // namespace attnprep::kernels

#endif  // ATTNPREP_KERNELS_OPS_MLA_INSERT_OP_H_
