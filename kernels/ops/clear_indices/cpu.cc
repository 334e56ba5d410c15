#include <algorithm>

#include "kernels/ops/clear_indices/op.h"

namespace attnprep::kernels::cpu {

void Run(const ClearIndices& p, const Context&) {
  for (int32_t t = 0; t < p.tokens; ++t) std::fill_n(p.out.At<int32_t>(t), p.columns, kNone);
}

}  // namespace attnprep::kernels::cpu
