// Parameters of the operations that prepare the indexer's queries and keys.
#ifndef ATTNPREP_KERNELS_INDEXER_H_
#define ATTNPREP_KERNELS_INDEXER_H_

#include "kernels/arguments.h"
#include "kernels/pages.h"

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
  Rows scales_out;  // MXFP4 only.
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

struct IndexKeyInsert {
  Rotation rotation;
  Rows k;
  Int64s slots;
  Int64s positions;
  RopeTable rope;
  Norm norm;
  Pages pages;

  ATTNPREP_HD void Conclude(const Context& context) const { pages.guard.Sign(slots, context); }
};

// Every index becomes -1.
struct ClearIndices {
  int32_t tokens;
  int32_t columns;
  Rows out;
};

}  // namespace attnprep::kernels

#endif  // ATTNPREP_KERNELS_INDEXER_H_
