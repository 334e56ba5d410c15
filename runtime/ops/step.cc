// Signatures of the operations that begin and end a managed cache's step.
#include <bit>

#include "attnprep/v1/operations.pb.h"
#include "runtime/ops/fields.h"
#include "runtime/ops/registry.h"
#include "runtime/ops/step_shape.h"

namespace attnprep::runtime {
namespace {

// A vector of bytes that the operation writes, and that cannot be leased.
Bound Bytes(Checker& c, Field field, const v1::Tensor& tensor, uint64_t least) {
  const int64_t bytes = tensor.shape_size() == 1 ? tensor.shape(0) : 0;
  c.Require(bytes >= static_cast<int64_t>(least), field,
            "must be uint8 [%d] or longer; take the operation from the cache's model", least);
  const Bound bound = c.Out(field, tensor, {v1::DATA_TYPE_UINT8}, {bytes});
  c.Require(bound.strides[0] == 1, field, "must be dense");
  return bound;
}

// Both write all of it, and so are in order with every operation on the cache or a step's tensors.
template <typename Op>
kernels::StepBuffers BuffersIn(Checker& c, const Op& op) {
  const v1::StepShape& shape = op.shape();
  c.InRange("shape.rows", shape.rows(), 1, 1 << 16);
  c.InRange("shape.sequences", shape.sequences(), 1, 1 << 12);
  c.InRange("shape.tokens", shape.tokens(), 1, kMaxTokens);
  c.InRange("shape.views", shape.views(), 1, 1 << 12);
  c.InRange("shape.pools", shape.pools_size(), 1, kernels::kMaxPools);
  for (int p = 0; c.ok() && p < shape.pools_size(); ++p) {
    const v1::StepPool& pool = shape.pools(p);
    c.InRange("shape.pools.page_tokens", pool.page_tokens(), 1, 256);
    c.InRange("shape.pools.table_width", pool.table_width(), 1, 1 << 22);
    c.Require(std::has_single_bit(pool.page_tokens()) &&
                  (p == kernels::kContextPool || std::has_single_bit(pool.table_width())),
              "shape.pools", "has a page_tokens or table_width that is not a power of two");
  }
  if (!c.ok()) return {};
  kernels::StepBuffers p = {.engine = EngineOf(op.steps().region()), .shape = ToStepShape(shape)};
  p.layout = kernels::LayOutSteps(p.shape);
  p.steps = Bytes(c, "steps", op.steps(), p.layout.bytes).data;
  Size rows("rows", INT32_MAX);
  c.Require(Given(op.pages()) && op.pages().strides().empty(), "pages",
            "must be given, without strides");
  p.pages = c.Out("pages", op.pages(), {v1::DATA_TYPE_UINT8}, {rows, kernels::kPagesRowBytes}).data;
  p.pages_bytes = uint64_t{kernels::kPagesRowBytes} * *rows;
  p.records = reinterpret_cast<kernels::ViewRecord*>(
      Bytes(c, "records", op.records(), p.shape.views * sizeof(kernels::ViewRecord)).data);
  return p;
}

const bool kBeginStep = RegisterCheck([](const v1::BeginStep& op, Checker& c) {
  c.Emit(kernels::BeginStep{BuffersIn(c, op), op.step()});
});

const bool kEndStep = RegisterCheck([](const v1::EndStep& op, Checker& c) {
  Size sequences("sequences", op.shape().sequences());
  c.Emit(kernels::EndStep{BuffersIn(c, op), op.own_kernels(),
                          OptionalInt32sIn(c, "accepted", op.accepted(), sequences)});
});

}  // namespace
}  // namespace attnprep::runtime
