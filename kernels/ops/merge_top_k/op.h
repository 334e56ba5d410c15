// Each rank lists its rows by rising index. An entry's place in the joined list is the number of
// entries before it in all those lists:
//
//   indices_out[t, place], scores_out[t, place] = indices[n, t, j], scores[n, t, j]
//
// indices_out is -1 beforehand. A list that does not rise is counted, and its entries may race.
#ifndef ATTNPREP_KERNELS_OPS_MERGE_TOP_K_OP_H_
#define ATTNPREP_KERNELS_OPS_MERGE_TOP_K_OP_H_

#include "kernels/formats/pages.h"

namespace attnprep::kernels {

struct MergeTopK {
  int32_t tokens;
  Divisor ranks;
  Divisor top_k;
  Rows scores;
  Rows indices;
  Rows scores_out;
  Rows indices_out;

  ATTNPREP_HD int32_t items() const { return tokens * ranks.value() * top_k.value(); }

  ATTNPREP_HD void Run(int32_t item, const Context& context) const {
    const int32_t list = top_k.Quotient(item), j = top_k.Remainder(item);
    const int32_t t = ranks.Quotient(list), own = ranks.Remainder(list);
    const int32_t index = indices.At<int32_t>(own, t)[j];
    if (index < 0) return;
    if (j > 0 && !Before(indices.At<int32_t>(own, t)[j - 1], index))
      return context.Count(Fault::kIndex);
    int32_t place = j;
    for (int32_t n = 0; n < static_cast<int32_t>(ranks.value()); ++n) {
      if (n != own) place += CountBefore(indices.At<int32_t>(n, t), index);
    }
    indices_out.At<int32_t>(t)[place] = index;
    scores_out.At<float>(t)[place] = scores.At<float>(own, t)[j];
  }

 private:
  // Padding comes last.
  ATTNPREP_HD static bool Before(uint32_t a, uint32_t b) { return a < b; }

  ATTNPREP_HD int32_t CountBefore(const int32_t* list, int32_t index) const {
    int32_t low = 0;
    for (int32_t high = top_k.value(); low < high;) {
      const int32_t middle = (low + high) / 2;
      Before(list[middle], index) ? low = middle + 1 : high = middle;
    }
    return low;
  }
};

namespace cpu {
void Run(const MergeTopK& p, const Context& context);
}
namespace cuda {
int Launch(const MergeTopK& p, const LaunchTarget& to);
}

}  // namespace attnprep::kernels

#endif  // ATTNPREP_KERNELS_OPS_MERGE_TOP_K_OP_H_
