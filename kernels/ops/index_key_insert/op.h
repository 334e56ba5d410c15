// The indexer's keys. Each step is optional.
//
//   pages[slots[t]] = hadamard(rope(norm(k[t]), positions[t] / ratio * ratio))
#ifndef ATTNPREP_KERNELS_OPS_INDEX_KEY_INSERT_OP_H_
#define ATTNPREP_KERNELS_OPS_INDEX_KEY_INSERT_OP_H_

#include "kernels/common/arguments.h"
#include "kernels/formats/pages.h"

namespace attnprep::kernels {

struct IndexKeyInsert {
  Rotation rotation;
  int32_t ratio;  // A power of two.
  Rows k;
  Int64s slots;
  Int64s positions;
  RopeTable rope;
  Norm norm;
  Pages pages;

  ATTNPREP_HD int64_t GroupStart(int64_t position) const { return position & -int64_t{ratio}; }
  ATTNPREP_HD void Conclude(const Context& context) const { pages.guard.Sign(slots, context); }
};

namespace cpu {
void Run(const IndexKeyInsert& p, const Context& context);
}
namespace cuda {
int Launch(const IndexKeyInsert& p, const LaunchTarget& to);
}

}  // namespace attnprep::kernels

#endif  // ATTNPREP_KERNELS_OPS_INDEX_KEY_INSERT_OP_H_
