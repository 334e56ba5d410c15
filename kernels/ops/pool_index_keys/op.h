// GLM-5.3-Flash's index keys, pooled channel by channel from four tokens j.
//
//   pages[slots[t]] = hadamard(sum_j softmax_j(gate_j + ape_j) * layer_norm(k_j))
#ifndef ATTNPREP_KERNELS_OPS_POOL_INDEX_KEYS_OP_H_
#define ATTNPREP_KERNELS_OPS_POOL_INDEX_KEYS_OP_H_

#include "kernels/ops/compress/groups.h"
#include "kernels/ops/compress/softmax.h"

namespace attnprep::kernels {

// A saved row is the token's normalized key, then its gate, in fp32.
struct PoolIndexKeys {
  Groups groups;
  Rows k;
  Rows gate;
  const float* ape;
  Norm norm;
  Pages pages;

  ATTNPREP_HD void Conclude(const Context& context) const {
    pages.guard.Sign(groups.slots, context);
  }
};

namespace cpu {
void Run(const PoolIndexKeys& p, const Context& context);
}
namespace cuda {
int Launch(const PoolIndexKeys& p, const LaunchTarget& to);
}

}  // namespace attnprep::kernels

#endif  // ATTNPREP_KERNELS_OPS_POOL_INDEX_KEYS_OP_H_
