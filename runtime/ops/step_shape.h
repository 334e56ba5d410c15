#ifndef ATTNPREP_RUNTIME_OPS_STEP_SHAPE_H_
#define ATTNPREP_RUNTIME_OPS_STEP_SHAPE_H_

#include <bit>
#include <cstdint>

#include "attnprep/v1/step.pb.h"
#include "kernels/common/step_layout.h"

namespace attnprep::runtime {

// `message` has at most kMaxPools pools, whose page_tokens are powers of two.
inline kernels::StepShape ToStepShape(const v1::StepShape& message) {
  kernels::StepShape shape = {.rows = message.rows(),
                              .sequences = message.sequences(),
                              .tokens = message.tokens(),
                              .entries = message.entries(),
                              .views = message.views()};
  for (const v1::StepPool& pool : message.pools()) {
    shape.pool[shape.pools++] = {
        .page_shift = static_cast<uint32_t>(std::countr_zero(pool.page_tokens())),
        .pages = pool.pages(),
        .table_width = pool.table_width(),
        .state = pool.state()};
  }
  return shape;
}

}  // namespace attnprep::runtime

#endif  // ATTNPREP_RUNTIME_OPS_STEP_SHAPE_H_
