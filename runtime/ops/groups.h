// Checks of the fields that the compressors share.
#ifndef ATTNPREP_RUNTIME_OPS_GROUPS_H_
#define ATTNPREP_RUNTIME_OPS_GROUPS_H_

#include "runtime/ops/fields.h"

namespace attnprep::runtime {

// `saved_width` is the number of values in a token's saved row. Ratio 1 saves none.
template <typename Op>
kernels::Groups GroupsIn(Checker& c, const Op& op, Size& tokens, int ratio, bool overlap,
                         int saved_width) {
  const v1::CompressorState& state = op.state();
  kernels::Groups groups = {.tokens = *tokens, .ratio = ratio, .overlap = overlap};
  groups.positions = Int64sIn(c, "positions", op.positions(), tokens);
  groups.requests = Int32sIn(c, "token_to_request", op.token_to_request(), tokens);
  groups.slots = SlotsIn(c, "slots", op.slots(), tokens);
  c.CountTokens(*tokens);
  if (ratio == 1) {
    c.Require(!op.has_state(), "state", "is given, but ratio 1 has none");
    return groups;
  }
  groups.state = c.View("state.view", state.view(), Checker::kInsert, kernels::StateFormats::kIds,
                        &groups.stamps);
  if (groups.online()) {
    c.Require(ratio == 128, "state.view", "is online, which needs ratio 128 and not %d", ratio);
  } else {
    c.Require(groups.state.width == saved_width, "state.view",
              "has width %d, but this compressor saves %d values a token", groups.state.width,
              saved_width);
  }
  groups.state_slots = SlotsIn(c, "state.slots", state.slots(), tokens);
  groups.state_table = TableIn(c, "state.block_table", state.block_table(), groups.state);
  groups.rollback_tokens =
      c.InRange("state.rollback_tokens", state.rollback_tokens(), 0, kernels::kMaxRollbackTokens);
  if (state.prefix_block() != 0) {
    c.Require(state.prefix_block() % ratio == 0, "state.prefix_block",
              "is %d, which is not a multiple of the ratio, %d", state.prefix_block(), ratio);
    groups.prefix_block =
        kernels::Divisor(c.InRange("state.prefix_block", state.prefix_block(), 1, kMaxRows));
  }
  return groups;
}

inline const float* ApeIn(Checker& c, const v1::Tensor& tensor, int ratio, int width) {
  const Bound ape = c.In("ape", tensor, {kFp32}, {ratio, width});
  c.Require(ape.strides[0] == 4 * width, "ape", "has rows %d bytes apart, but must be dense",
            ape.strides[0]);
  return reinterpret_cast<const float*>(ape.data);
}

}  // namespace attnprep::runtime

#endif  // ATTNPREP_RUNTIME_OPS_GROUPS_H_
