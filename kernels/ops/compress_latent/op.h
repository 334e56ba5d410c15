// V4.1's compressor. Each `ratio` tokens, which is 1 or 2, yield a row, pooled channel by channel
// from the group's members j. One token needs no score.
//
//   latent_out[t]   = bf16(rms(sum_j softmax_j(score_j) * value_j) * weight), or zeros for no row
//   pages[slots[t]] = rope(latent_out[t], position of the group's first token)
//
// Groups with scales are quantized straight from the rotation, and plain rows from bf16.
#ifndef ATTNPREP_KERNELS_OPS_COMPRESS_LATENT_OP_H_
#define ATTNPREP_KERNELS_OPS_COMPRESS_LATENT_OP_H_

#include "kernels/ops/compress/op.h"

namespace attnprep::kernels {

// It has no `ape`, and with ratio 1 no state.
struct CompressLatent : Compress {
  Rows latent_out;

  struct Work {
    RowAddress to;         // Null for no row.
    const float* earlier;  // The kv_score row of the group's first token, if that is another.
    int64_t position;      // Of that token.
  };

  // Threads that share a token all ask, and one of them is the leader, which counts faults.
  ATTNPREP_HD Work WorkOf(int32_t t, const Context& context, bool is_leader = true) const {
    const Groups::Token token = groups.At(t);
    const int64_t slot = groups.slots.Or(t, kNone), first = token.position - (groups.ratio - 1);
    const bool emits = groups.Emits(token, slot), pools = groups.ratio > 1;
    const Member earlier = MemberOf(token, 1, emits & pools);
    const RowAddress to = pages.ForWrite(emits ? slot : kNone, context, is_leader);
    const bool lacks =
        groups.Lacks(earlier.slot, groups.Inspect(earlier.slot), first, context, is_leader);
    const bool outside = (to.values != nullptr) & !rope.Covers(first);
    // With state, whoever saves it counts a bad position.
    context.CountIf((outside | (!pools & groups.HasBadPosition(token))) & is_leader,
                    Fault::kPosition);
    return {{lacks | outside ? nullptr : to.values, to.scales}, earlier.row, first};
  }

  ATTNPREP_HD static float Pooled(float first_value, float first_score, float value, float score) {
    return Pooling::Of({first_score, score}, {first_value, value}).Mean();
  }
};

namespace cpu {
void Run(const CompressLatent& p, const Context& context);
}
namespace cuda {
int Launch(const CompressLatent& p, const LaunchTarget& to);
}

}  // namespace attnprep::kernels

#endif  // ATTNPREP_KERNELS_OPS_COMPRESS_LATENT_OP_H_
