// Checks of the fields that many operations have.
#ifndef ATTNPREP_RUNTIME_OPS_FIELDS_H_
#define ATTNPREP_RUNTIME_OPS_FIELDS_H_

#include "attnprep/v1/operations.pb.h"
#include "runtime/ops/checker.h"
#include "runtime/ops/view.h"

namespace attnprep::runtime {

using kernels::kIndexWidth;
using kernels::kKvWidth;
using kernels::kRopeWidth;

inline constexpr v1::DataType kBf16 = v1::DATA_TYPE_BFLOAT16;
inline constexpr v1::DataType kFp16 = v1::DATA_TYPE_FLOAT16;
inline constexpr v1::DataType kFp32 = v1::DATA_TYPE_FLOAT32;
inline constexpr v1::DataType kFp8 = v1::DATA_TYPE_FLOAT8_E4M3;
inline constexpr v1::DataType kUint8 = v1::DATA_TYPE_UINT8;
inline constexpr v1::DataType kInt32 = v1::DATA_TYPE_INT32;
inline constexpr v1::DataType kInt64 = v1::DATA_TYPE_INT64;

kernels::Int32s Int32sIn(Checker& c, Field field, const v1::Tensor& tensor, Axis size);
kernels::Int64s Int64sIn(Checker& c, Field field, const v1::Tensor& tensor, Axis size);
// Empty if the tensor is not given.
kernels::Int32s OptionalInt32sIn(Checker& c, Field field, const v1::Tensor& tensor, Axis size);
kernels::Vector<int32_t> Int32sOut(Checker& c, Field field, const v1::Tensor& tensor, Size& size);

// int64 [<= tokens].
kernels::Int64s SlotsIn(Checker& c, Field field, const v1::Tensor& tensor, const Size& tokens);

// The optional field "valid".
kernels::Liveness ValidIn(Checker& c, const v1::Tensor& valid, Size& tokens);

kernels::BlockTable TableIn(Checker& c, const char* field, const v1::BlockTable& table,
                            const kernels::Pages& pages);

// The fields that turn a token's rows into slots.
template <typename Op, typename Params>
void LookupIn(Checker& c, const Op& op, Size& tokens, Params& p) {
  p.requests = Int32sIn(c, "token_to_request", op.token_to_request(), tokens);
  p.table =
      TableIn(c, "block_table", op.block_table(), c.View("view", op.view(), Checker::kGeometry));
  p.live = ValidIn(c, op.valid(), tokens);
}

// The field "ratio" of an index map.
inline kernels::Divisor RatioIn(Checker& c, uint32_t ratio) {
  return kernels::Divisor(c.InRange("ratio", ratio, 1, kMaxColumns));
}

// The field "rope_table".
kernels::RopeTable RopeTableIn(Checker& c, const v1::Tensor& table);

// fp32 or bf16 [width].
kernels::Floats WeightIn(Checker& c, Field field, const v1::Tensor& tensor, int width);

// The field "eps". It must be positive, or a row of zeros would give NaN.
float Epsilon(Checker& c, float eps);

// A scale that, like its reciprocal, is positive and finite; 1 if it is not `given`.
float ScaleOr1(Checker& c, Field field, bool given, float value);

// The field "kv_scale" of `op`, which only an FP8 view takes. It is noted in `pages`.
template <typename Op>
float KvScale(Checker& c, const Op& op, kernels::Pages& pages) {
  const bool fp8 = TraitsOf(pages.encoding.format).view_scale;
  c.Require(!op.has_kv_scale() || op.kv_scale() == 1 || fp8, "kv_scale",
            "is %g, but only a PAGE_FORMAT_FP8 view has one", op.kv_scale());
  const float scale = ScaleOr1(c, "kv_scale", op.has_kv_scale(), op.kv_scale());
  if (fp8) pages.guard.scale = scale;
  return scale;
}

// The fields "rope_table" and "positions" of `op`, if it `rotates`.
template <typename Op, typename Params>
void RopeIn(Checker& c, const Op& op, bool rotates, Size& tokens, Params& p) {
  if (!rotates) return;
  p.rope = RopeTableIn(c, op.rope_table());
  p.positions = Int64sIn(c, "positions", op.positions(), tokens);
}

static_assert(v1::ROTATION_FIRST_ADJACENT == static_cast<int>(kernels::Rotation::kFirstAdjacent));

// The same, and the field "rotation".
template <typename Op, typename Params>
void RotationIn(Checker& c, const Op& op, Size& tokens, Params& p) {
  const bool rotates = op.rotation() != v1::ROTATION_UNSPECIFIED;
  c.Require(v1::Rotation_IsValid(op.rotation()), "rotation", "is %d, which is not a Rotation",
            op.rotation());
  c.Require(rotates || !Given(op.rope_table()), "rotation",
            "is not set, but there is a rope_table");
  p.rotation = static_cast<kernels::Rotation>(op.rotation());
  RopeIn(c, op, rotates, tokens, p);
}

// The fields "norm_weight" and "eps" of `op`.
template <typename Op>
kernels::Norm RmsNormIn(Checker& c, const Op& op, int width) {
  return {.weight = WeightIn(c, "norm_weight", op.norm_weight(), width),
          .eps = Epsilon(c, op.eps())};
}

// The optional LayerNorm of an index key.
template <typename Op>
kernels::Norm LayerNormIn(Checker& c, const Op& op) {
  if (!Given(op.norm_weight()) && !Given(op.norm_bias())) return {};
  return {WeightIn(c, "norm_weight", op.norm_weight(), kIndexWidth),
          WeightIn(c, "norm_bias", op.norm_bias(), kIndexWidth), Epsilon(c, op.eps())};
}

// For the operations whose formulas always round on the way.
inline void RefuseRoundOnce(Checker& c, const kernels::Pages& pages) {
  c.Require(!pages.encoding.round_once, "view", "has round_once, which this operation lacks");
}

// The field "padded_heads".
inline int32_t PaddedHeads(Checker& c, uint32_t padded_heads, const Size& heads) {
  return padded_heads ? c.InRange("padded_heads", padded_heads, *heads, kMaxHeads) : *heads;
}

// Engines pass a tensor of width 0 for a model without a rotary part.
inline bool HasRotaryPart(const v1::Tensor& tensor) {
  return Given(tensor) && (tensor.shape().empty() || *tensor.shape().rbegin() != 0);
}

// The field "view", of an index format.
kernels::Pages IndexView(Checker& c, const v1::ViewRef& view, Checker::Use use);

}  // namespace attnprep::runtime

#endif  // ATTNPREP_RUNTIME_OPS_FIELDS_H_
