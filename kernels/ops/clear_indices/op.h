// out[t, j] = -1
#ifndef ATTNPREP_KERNELS_OPS_CLEAR_INDICES_OP_H_
#define ATTNPREP_KERNELS_OPS_CLEAR_INDICES_OP_H_

#include "kernels/common/arguments.h"
#include "kernels/formats/pages.h"

namespace attnprep::kernels {

struct ClearIndices {
  int32_t tokens;
  int32_t columns;
  Rows out;
};

namespace cpu {
void Run(const ClearIndices& p, const Context& context);
}
namespace cuda {
int Launch(const ClearIndices& p, const LaunchTarget& to);
}

}  // namespace attnprep::kernels

#endif  // ATTNPREP_KERNELS_OPS_CLEAR_INDICES_OP_H_
