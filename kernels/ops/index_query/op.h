// The indexer's query, in its keys' format. A head with one scale has it folded into its weight.
//
//   values_out[t, h], scale = quantize(hadamard(rope(q[t, h], positions[t])))
//   weights_out[t, h]       = weights[t, h] * scale * softmax_scale * head_scale
#ifndef ATTNPREP_KERNELS_OPS_INDEX_QUERY_OP_H_
#define ATTNPREP_KERNELS_OPS_INDEX_QUERY_OP_H_

#include "kernels/common/arguments.h"
#include "kernels/formats/pages.h"

namespace attnprep::kernels {

struct IndexQuery {
  int32_t tokens;
  int32_t heads;
  Rotation rotation;
  Encoding encoding;
  bool bf16_weights;
  float softmax_scale;
  float head_scale;
  Rows q;
  Rows weights;
  Int64s positions;
  RopeTable rope;
  Rows values_out;
  Rows scales_out;  // Only if a head has several.
  Rows weights_out;
  Liveness live;

  ATTNPREP_HD Floats Weights(int32_t token) const { return {weights.At(token), bf16_weights}; }
  // `scale` is what the head's values must be multiplied by.
  ATTNPREP_HD float Scaled(float weight, float scale) const {
    return weight * scale * softmax_scale * head_scale;
  }
  ATTNPREP_HD RowAddress Destination(int32_t token, int32_t head) const {
    return {values_out.At(token, head), scales_out.data ? scales_out.At(token, head) : nullptr};
  }
};

namespace cpu {
void Run(const IndexQuery& p, const Context& context);
}
namespace cuda {
int Launch(const IndexQuery& p, const LaunchTarget& to);
}

}  // namespace attnprep::kernels

#endif  // ATTNPREP_KERNELS_OPS_INDEX_QUERY_OP_H_
