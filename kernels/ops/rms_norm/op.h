// out[t] = x[t] * rsqrt(mean(x[t]^2) + eps) * weight
#ifndef ATTNPREP_KERNELS_OPS_RMS_NORM_OP_H_
#define ATTNPREP_KERNELS_OPS_RMS_NORM_OP_H_

#include "kernels/common/arguments.h"

namespace attnprep::kernels {

struct RmsNorm {
  static constexpr int kMaxWidth = 2048;

  int32_t tokens;
  int32_t width;
  Rows x;
  Norm norm;
  Rows out;
};

namespace cpu {
void Run(const RmsNorm& p, const Context& context);
}
namespace cuda {
int Launch(const RmsNorm& p, const LaunchTarget& to);
}

}  // namespace attnprep::kernels

#endif  // ATTNPREP_KERNELS_OPS_RMS_NORM_OP_H_
