#include "kernels/ops/build_rope_table/op.h"

namespace attnprep::kernels::cpu {

void Run(const BuildRopeTable& p, const Context&) {
  for (int32_t position = 0; position < p.positions; ++position) {
    for (int pair = 0; pair < BuildRopeTable::kPairs; ++pair) p.Run(position, pair);
  }
}

}  // namespace attnprep::kernels::cpu
