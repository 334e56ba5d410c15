// Parameters of the operations that prepare attention's query and store its KV.
#ifndef ATTNPREP_KERNELS_ATTENTION_INPUTS_H_
#define ATTNPREP_KERNELS_ATTENTION_INPUTS_H_

#include "kernels/arguments.h"
#include "kernels/pages.h"

namespace attnprep::kernels {

struct QNormRopeKvInsert {
  int32_t tokens;
  int32_t heads;
  int32_t padded_heads;  // 0 without a query.
  Half half;
  Rows q;
  Rows q_out;
  Int64s positions;
  RopeTable rope;
  float eps;
  float q_gain;   // For an FP8 view.
  float kv_gain;  // Likewise.
  Rows kv;
  Int64s slots;  // Empty without KV.
  Floats kv_norm_weight;
  Pages pages;
  bool has_kv;

  ATTNPREP_HD bool fp8() const { return pages.encoding.format == PageFormat::kFp8; }
  // Only the faults of a query ask, here and in the other operations.
  ATTNPREP_HD bool live(int32_t t) const { return !has_kv || slots.Or(t, kNone) >= 0; }
  ATTNPREP_HD void Conclude(const Context& context) const { pages.guard.Sign(slots, context); }
};

// out = x / rms(x) * weight.
struct RmsNorm {
  static constexpr int kMaxWidth = 2048;

  int32_t tokens;
  int32_t width;
  Rows x;
  Norm norm;
  Rows out;
};

struct MlaInsert {
  int32_t tokens;  // Those with slots, or all if there is an output.
  Rows latent;
  Rows k_rope;  // May be absent.
  Int64s slots;
  Int64s positions;
  RopeTable rope;
  Norm norm;
  float kv_scale;
  Pages pages;
  Rows latent_out;  // May be absent.
  Rows k_rope_out;  // Likewise.

  ATTNPREP_HD void Conclude(const Context& context) const { pages.guard.Sign(slots, context); }
};

struct RotateQuery {
  int32_t tokens;
  int32_t heads;
  Rows q;
  Rows q_out;
  Int64s positions;
  RopeTable rope;
  Liveness live;
};

struct PackQuery {
  int32_t tokens;
  int32_t heads;
  int32_t padded_heads;
  bool fp8;
  bool rope_out;    // The output has a rotary part, which is zeros without q_rope.
  bool round_once;  // Only with FP8. It divides by `scale`, where others multiply by `gain`.
  float scale;
  float gain;
  Rows q_nope;
  Rows q_rope;
  Rows q_out;
  Int64s positions;
  RopeTable rope;
  Liveness live;
};

}  // namespace attnprep::kernels

#endif  // ATTNPREP_KERNELS_ATTENTION_INPUTS_H_
