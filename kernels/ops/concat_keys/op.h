// out[n, h] = k_nope[n, h] followed by k_rope[n], which all heads share
#ifndef ATTNPREP_KERNELS_OPS_CONCAT_KEYS_OP_H_
#define ATTNPREP_KERNELS_OPS_CONCAT_KEYS_OP_H_

#include "kernels/common/arguments.h"

namespace attnprep::kernels {

struct ConcatKeys {
  static constexpr int32_t kVectorWidth = sizeof(PageVector) / sizeof(uint16_t);

  int32_t rows;
  Divisor heads;
  Divisor vectors;  // In a head of `out`.
  Rows k_nope;
  Rows k_rope;
  Rows out;

  ATTNPREP_HD int32_t items() const { return rows * heads.value() * vectors.value(); }

  // An item is 16 bytes of `out`, so a warp's stores are contiguous.
  ATTNPREP_HD void Run(int32_t item, const Context&) const {
    const int32_t key = vectors.Quotient(item), v = vectors.Remainder(item);
    const int32_t n = heads.Quotient(key), h = heads.Remainder(key);
    const int32_t own = vectors.value() - kRopeWidth / kVectorWidth;
    const PageVector* from =
        v < own ? k_nope.At<PageVector>(n, h) + v : k_rope.At<PageVector>(n) + (v - own);
    out.At<PageVector>(n, h)[v] = *from;
  }
};

namespace cpu {
void Run(const ConcatKeys& p, const Context& context);
}
namespace cuda {
int Launch(const ConcatKeys& p, const LaunchTarget& to);
}

}  // namespace attnprep::kernels

#endif  // ATTNPREP_KERNELS_OPS_CONCAT_KEYS_OP_H_
