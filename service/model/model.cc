#include "service/model/model.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <initializer_list>
#include <map>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "base/round.h"
#include "kernels/common/step_layout.h"
#include "runtime/ops/step_shape.h"
#include "runtime/ops/view.h"
#include "service/model/budget.h"
#include "service/model/family.h"
#include "service/model/layer_builder.h"
#include "service/model/parts/parts.h"
#include "service/model/pool_rule.h"
#include "service/model/spec.h"
#include "service/model/step_templates.h"

namespace attnprep::service {
namespace {

constexpr uint64_t kMaxStepBytes = 1 << 30;

// The most that the slab's header takes, and that aligning one view or tensor wastes.
constexpr uint64_t kHeaderBytes = 4096;
constexpr uint64_t kAlignment = kernels::kPagesRowBytes;

// The pools have no pages yet.
absl::Status AddLayers(ModelLayout& layout) {
  const v1::ModelSpec& spec = layout.model.spec();
  const Family& family = FamilyOf(layout.model.config());
  v1::Pool& context = *layout.model.add_pools();
  context.set_name(kContextPoolName);
  context.set_page_tokens(spec.page_tokens() > 0 ? spec.page_tokens() : family.page_tokens[0]);
  for (uint32_t i = spec.first_layer(); i < spec.first_layer() + spec.layer_count(); ++i) {
    const bool linear =
        layout.model.config().layer_types(static_cast<int>(i)) == v1::LAYER_TYPE_UNSPECIFIED;
    if (linear && spec.recurrent_state_bytes() == 0) continue;
    LayerBuilder layer(layout, i);
    linear ? AddRecurrentState(layer) : family.add_layer(layer);
    ABSL_RETURN_IF_ERROR(layer.Finish());
  }
  if (!layout.model.layers().empty()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("first_layer ", spec.first_layer(),
                                                 " and layer_count ", spec.layer_count(),
                                                 " leave no layer with sparse attention"));
}

uint64_t StepBytes(const v1::StepShape& shape) {
  return kernels::LayOutSteps(runtime::ToStepShape(shape)).bytes;
}

// The pools' pages are still unknown, and do not change the buffers' size.
absl::StatusOr<v1::StepShape> ShapeSteps(const ModelLayout& layout) {
  const v1::ModelSpec& spec = layout.model.spec();
  v1::StepShape shape;
  shape.set_rows(spec.max_sequences());
  shape.set_sequences(spec.max_step_sequences());
  shape.set_tokens(spec.max_step_tokens());
  shape.set_views(layout.cache.views_size());
  // For each sequence: its whole context table, as after a fork; and in the other pools what it
  // needs at its start, at a checkpoint and at its end, or a page for each draft token in flight.
  uint64_t entries = 0;
  for (const v1::Pool& pool : layout.model.pools()) {
    const PoolRule rule = PoolRule::Of(pool);
    const uint32_t step_pages = pool.state() ? 0 : rule.Pages(spec.max_step_tokens());
    const uint32_t width = pool.group() == 0 ? rule.Pages(spec.max_context())
                                             : std::bit_ceil(rule.MostNeeded() + step_pages);
    entries +=
        pool.group() == 0 ? width : 3 * rule.MostNeeded() + kernels::kStepSlots * kMaxDraftTokens;
    v1::StepPool& step_pool = *shape.add_pools();
    step_pool.set_page_tokens(pool.page_tokens());
    step_pool.set_table_width(width);
    step_pool.set_state(pool.state());
  }
  entries *= spec.max_step_sequences();
  if (shape.pools_size() > 1) entries += spec.max_step_tokens();
  shape.set_entries(static_cast<uint32_t>(std::min(entries, kMaxStepBytes)));
  if (StepBytes(shape) > kMaxStepBytes) {
    return absl::InvalidArgumentError(
        absl::StrCat("max_context ", spec.max_context(), ", max_sequences ", spec.max_sequences(),
                     " and max_step_sequences ", spec.max_step_sequences(),
                     " make block tables of over 1 GiB; lower one of them"));
  }
  return shape;
}

void AddBuffer(std::string_view name, uint64_t bytes, v1::CacheLayout& layout) {
  v1::Weight& buffer = *layout.add_weights();
  buffer.set_name(name);
  buffer.set_dtype(v1::DATA_TYPE_UINT8);
  buffer.add_shape(static_cast<int64_t>(bytes));
}

uint64_t FixedBytes(const v1::CacheLayout& layout) {
  uint64_t bytes = kHeaderBytes + kAlignment * (layout.views_size() + layout.weights_size() + 1);
  for (const v1::RopeTable& table : layout.rope_tables()) {
    bytes += sizeof(float) * 64 * table.spec().max_positions();
  }
  for (const v1::Weight& weight : layout.weights()) {
    uint64_t size = weight.dtype() == v1::DATA_TYPE_FLOAT32 ? sizeof(float) : 1;
    for (const int64_t n : weight.shape()) size *= n;
    bytes += size;
  }
  return bytes;
}

// Readers of plain rows take a view as one array, so only pages of packed rows can lie apart.
bool SharesPools(const v1::Model& model) {
  const auto has_bytes = [](const v1::Pool& pool) { return pool.page_bytes() > 0; };
  const auto format = static_cast<kernels::PageFormat>(model.spec().kv_format());
  return model.spec().managed() && std::ranges::count_if(model.pools(), has_bytes) > 1 &&
         runtime::TraitsOf(format).takes_rule;
}

// Calls `visit` with each view and its pool.
template <typename Visit>
void ForViews(ModelLayout& layout, const Visit& visit) {
  auto view = layout.cache.mutable_views()->begin();
  for (const v1::Layer& layer : layout.model.layers()) {
    for (const v1::LayerView& entry : layer.views()) {
      visit(*view++,
            *std::ranges::find(*layout.model.mutable_pools(), entry.pool(), &v1::Pool::name));
    }
  }
}

// A shared pool's page can start at several places within its own length, so that it fits beside a
// page of another size. The views need only a stride that holds their own part.
void ChooseStrides(ModelLayout& layout) {
  constexpr uint64_t kMostStarts = 16;
  std::map<const v1::Pool*, uint64_t> units;
  ForViews(layout, [&](const v1::View& view, v1::Pool& pool) {
    pool.set_page_stride(std::max(pool.page_stride(), view.page_stride()));
    // The KV's readers count a stride in rows.
    const v1::ModelSpec& spec = layout.model.spec();
    if (view.format() == spec.kv_format() || view.format() == spec.compressed_format()) {
      units[&pool] = view.row_stride();
    }
  });
  for (v1::Pool& pool : *layout.model.mutable_pools()) {
    if (pool.page_bytes() == 0) continue;
    const uint64_t starts = std::min(kMostStarts, pool.page_bytes() / pool.page_stride());
    const uint64_t unit = units.contains(&pool) ? units[&pool] : kAlignment;
    pool.set_page_stride(RoundUp(RoundUp(pool.page_bytes(), starts) / starts, unit));
  }
}

// A shared pool's page is one run of bytes, with a part for each view. Otherwise a view is one run.
// Returns where the views end.
uint64_t PlaceViews(ModelLayout& layout) {
  uint64_t end = 0;
  std::map<const v1::Pool*, uint64_t> filled;
  ForViews(layout, [&](v1::View& view, const v1::Pool& pool) {
    view.set_pages(pool.pages());
    view.set_offset(end);
    if (layout.model.shared_bytes() > 0) {
      view.set_offset(std::exchange(filled[&pool], filled[&pool] + view.page_stride()));
      view.set_page_stride(pool.page_stride());
    }
    end = std::max(end, RoundUp(view.offset() + view.pages() * view.page_stride(), kAlignment));
  });
  return end;
}

}  // namespace

absl::StatusOr<ModelLayout> LayOutModel(const v1::ModelSpec& spec) {
  ModelLayout layout;
  ABSL_ASSIGN_OR_RETURN(layout.model, CompleteSpec(spec));
  ABSL_RETURN_IF_ERROR(AddLayers(layout));
  const bool shared = SharesPools(layout.model);
  if (shared) {
    ChooseStrides(layout);
    AddBuffer(kSpareTensor,
              std::ranges::max(layout.model.pools(), {}, &v1::Pool::page_bytes).page_bytes(),
              layout.cache);
  }
  if (shared && spec.max_sequences() == 0) FitMaxSequences(layout.model);
  v1::StepShape shape;
  if (spec.managed()) {
    ABSL_ASSIGN_OR_RETURN(shape, ShapeSteps(layout));
    AddBuffer(kStepsTensor, StepBytes(shape), layout.cache);
  }
  ABSL_RETURN_IF_ERROR(
      (shared ? ShareBudget : SplitBudget)(FixedBytes(layout.cache), layout.model));
  const uint64_t pages_bytes = PlaceViews(layout);

  if (spec.managed()) {
    for (int p = 0; p < shape.pools_size(); ++p) {
      shape.mutable_pools(p)->set_pages(layout.model.pools(p).pages());
    }
    AddStepTemplates(shape, pages_bytes, layout.model);
  } else {
    AddPaddingTemplate(layout.model);
  }
  return layout;
}

}  // namespace attnprep::service
