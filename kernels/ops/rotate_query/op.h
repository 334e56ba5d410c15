// q_out[t, h] = rope(q[t, h], positions[t])
#ifndef ATTNPREP_KERNELS_OPS_ROTATE_QUERY_OP_H_
#define ATTNPREP_KERNELS_OPS_ROTATE_QUERY_OP_H_

#include "kernels/common/arguments.h"

namespace attnprep::kernels {

struct RotateQuery {
  int32_t tokens;
  int32_t heads;
  Rows q;
  Rows q_out;
  Int64s positions;
  RopeTable rope;
  Liveness live;
};

namespace cpu {
void Run(const RotateQuery& p, const Context& context);
}
namespace cuda {
int Launch(const RotateQuery& p, const LaunchTarget& to);
}

}  // namespace attnprep::kernels

#endif  // ATTNPREP_KERNELS_OPS_ROTATE_QUERY_OP_H_
