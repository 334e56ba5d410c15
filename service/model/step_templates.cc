#include "service/model/step_templates.h"

#include <algorithm>
#include <string>

#include "kernels/common/step_layout.h"
#include "runtime/ops/view.h"
#include "service/model/layer_builder.h"
#include "service/model/model.h"
#include "service/model/op.h"

namespace attnprep::service {
namespace {

void WriteStepBuffers(auto& op, const v1::StepShape& shape, uint64_t pages_bytes) {
  *op->mutable_shape() = shape;
  op->mutable_pages()->set_dtype(v1::DATA_TYPE_UINT8);
  op->mutable_pages()->add_shape(static_cast<int64_t>(pages_bytes / kernels::kPagesRowBytes));
  op->mutable_pages()->add_shape(kernels::kPagesRowBytes);
  op.Own("steps", kStepsTensor)
      .Own("pages.region", "cache")
      .Own("records", runtime::kRecordsTensor);
}

}  // namespace

void AddPaddingTemplate(v1::Model& model) {
  for (const v1::Pool& pool : model.pools()) {
    const std::string slots = pool.name() + ".slots";
    // The slots of compressed rows follow from the table, so a pool of only those takes none.
    const auto takes = [&](const v1::Layer& layer) { return HasHole(layer.prepare(), slots); };
    if (std::ranges::none_of(model.layers(), takes)) continue;
    Op<v1::DropPadding> op(*model.mutable_padding());
    op.In("slots", slots).In("tokens", "batch.tokens").Optional("token_count", "token_count");
    op.Out("slots_out", slots);
  }
}

void AddStepTemplates(const v1::StepShape& shape, uint64_t pages_bytes, v1::Model& model) {
  Op<v1::BeginStep> begin(*model.mutable_begin_step());
  WriteStepBuffers(begin, shape, pages_bytes);
  begin.Optional("step", "batch.step");

  Op<v1::EndStep> end(*model.mutable_end_step());
  WriteStepBuffers(end, shape, pages_bytes);
  end.Optional("own_kernels", "own_kernels").Optional("accepted", "accepted");
}

}  // namespace attnprep::service
