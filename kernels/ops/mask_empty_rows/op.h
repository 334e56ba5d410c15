// Where lengths[t] is 0: lse[t, h] = -inf, and attention[t, h] = 0
#ifndef ATTNPREP_KERNELS_OPS_MASK_EMPTY_ROWS_OP_H_
#define ATTNPREP_KERNELS_OPS_MASK_EMPTY_ROWS_OP_H_

#include "kernels/formats/pages.h"

namespace attnprep::kernels {

struct MaskEmptyRows {
  Int32s lengths;
  int32_t heads;
  int32_t head_bytes;
  Rows lse;        // May be absent.
  Rows attention;  // Likewise.
};

namespace cpu {
void Run(const MaskEmptyRows& p, const Context& context);
}
namespace cuda {
int Launch(const MaskEmptyRows& p, const LaunchTarget& to);
}

}  // namespace attnprep::kernels

#endif  // ATTNPREP_KERNELS_OPS_MASK_EMPTY_ROWS_OP_H_
