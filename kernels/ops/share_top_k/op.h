// Rank n of N holds every N-th run of I rows. For its selected row l = indices[t, j],
//
//   indices_out[t, j] = l / I * N * I + n * I + l % I
//   scores_out[t, j]  = scores[t, starts[t] + l]
#ifndef ATTNPREP_KERNELS_OPS_SHARE_TOP_K_OP_H_
#define ATTNPREP_KERNELS_OPS_SHARE_TOP_K_OP_H_

#include "kernels/formats/pages.h"

namespace attnprep::kernels {

struct ShareTopK {
  int32_t tokens;
  int32_t width;
  Divisor top_k;
  Divisor interleave;
  int32_t ranks;
  int32_t rank;
  bool bf16;
  Rows scores;
  Int32s starts;  // May be absent.
  Rows indices;
  Rows scores_out;
  Rows indices_out;

  ATTNPREP_HD int32_t items() const { return tokens * top_k.value(); }

  ATTNPREP_HD void Run(int32_t item, const Context& context) const {
    const int32_t t = top_k.Quotient(item), j = top_k.Remainder(item);
    const int32_t row = indices.At<int32_t>(t)[j];
    const int64_t first = starts.Or(t, 0), column = first + row;
    const int64_t run = int64_t{interleave.Quotient(row)} * ranks + rank;
    const int64_t index = run * interleave.value() + interleave.Remainder(row);
    const bool taken = row >= 0 && first >= 0 && column < width && index <= INT32_MAX;
    context.CountIf(row >= 0 && !taken, Fault::kIndex);
    indices_out.At<int32_t>(t)[j] = taken ? index : kNone;
    scores_out.At<float>(t)[j] = taken ? Floats{scores.At(t), bf16}[column] : 0;
  }
};

namespace cpu {
void Run(const ShareTopK& p, const Context& context);
}
namespace cuda {
int Launch(const ShareTopK& p, const LaunchTarget& to);
}

}  // namespace attnprep::kernels

#endif  // ATTNPREP_KERNELS_OPS_SHARE_TOP_K_OP_H_
