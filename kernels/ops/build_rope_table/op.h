// out[p] = amplitude * [cos(p * frequencies), sin(p * frequencies)]
#ifndef ATTNPREP_KERNELS_OPS_BUILD_ROPE_TABLE_OP_H_
#define ATTNPREP_KERNELS_OPS_BUILD_ROPE_TABLE_OP_H_

#include "kernels/common/arguments.h"

namespace attnprep::kernels {

struct BuildRopeTable {
  static constexpr int kPairs = kRopeWidth / 2;

  int32_t positions;
  float frequencies[kPairs];
  double amplitude;
  Rows out;

  // The angle is an fp32 product, as in the engines. Its cosine and sine are taken in double, so
  // that both devices round to the same fp32.
  ATTNPREP_HD void Run(int32_t position, int pair) const {
    const double angle = static_cast<float>(position) * frequencies[pair];
    float* row = out.At<float>(position);
    row[pair] = amplitude * cos(angle);
    row[kPairs + pair] = amplitude * sin(angle);
  }
};

namespace cpu {
void Run(const BuildRopeTable& p, const Context& context);
}
namespace cuda {
int Launch(const BuildRopeTable& p, const LaunchTarget& to);
}

}  // namespace attnprep::kernels

#endif  // ATTNPREP_KERNELS_OPS_BUILD_ROPE_TABLE_OP_H_
