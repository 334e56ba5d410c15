#include "service/model/layer_builder.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "runtime/ops/view.h"
#include "service/model/pieces.h"

namespace attnprep::service {

LayerBuilder::LayerBuilder(ModelLayout& layout, uint32_t index)
    : layout_(layout), layer_(*layout.model.add_layers()) {
  layer_.set_index(index);
  layer_.set_type(config().layer_types(static_cast<int>(index)));
  layer_.set_ratio(1);
  layer_.set_index_ratio(config().index_ratio());
}

v1::Pool& LayerBuilder::PoolNamed(std::string_view name) {
  auto& pools = *model().mutable_pools();
  const auto found = std::ranges::find(pools, name, &v1::Pool::name);
  return found != pools.end() ? *found : *pools.Add();
}

PoolView& LayerBuilder::AddView(std::string_view role, v1::PageFormat format, uint32_t width,
                                uint32_t ratio, const PoolSpec& pool) {
  v1::Pool& shared = PoolNamed(pool.name);
  if (shared.name().empty()) {
    shared.set_name(pool.name);
    shared.set_page_tokens(pool.page_tokens);
    shared.set_group(pool.group);
    shared.set_overlap(pool.overlap);
    shared.set_history(pool.history);
    shared.set_state(pool.state);
  }
  PoolView& added = views_.emplace_back(std::string(role), pool.name, ratio);
  added.view.set_name(LayerName(layer_, role));
  added.view.set_format(format);
  added.view.set_width(width);
  added.view.set_page_rows(shared.page_tokens() / ratio);
  added.view.set_pages(1);
  return added;
}

const PoolView& LayerBuilder::ShareView(std::string_view role, uint32_t source, uint32_t ratio) {
  PoolView& shared =
      shared_views_.emplace_back(std::string(role), std::string(kContextPoolName), ratio);
  const auto owner = std::ranges::find(model().layers(), source, &v1::Layer::index);
  if (owner == model().layers().end()) {
    status_.Update(absl::InvalidArgumentError(absl::StrCat(
        "first_layer is ", spec().first_layer(), ", but layer ", layer_.index(),
        " reads the rows of layer ", source, "; begin each pipeline stage at a KV source")));
    return shared;
  }
  const v1::LayerView& entry = *layer_.add_shared_views() =
      *std::ranges::find(owner->views(), role, &v1::LayerView::role);
  shared.view = *std::ranges::find(layout_.cache.views(), entry.name(), &v1::View::name);
  return shared;
}

std::string LayerBuilder::AddWeight(std::string_view name, std::initializer_list<int64_t> shape) {
  layer_.add_weights(name);
  v1::Weight& weight = *layout_.cache.add_weights();
  weight.set_name(LayerName(layer_, name));
  weight.set_dtype(v1::DATA_TYPE_FLOAT32);
  weight.mutable_shape()->Assign(shape.begin(), shape.end());
  return weight.name();
}

void LayerBuilder::UseRope(std::string_view name, const v1::RopeSpec& frequencies) {
  layer_.set_rope_table(name);
  if (std::ranges::count(layout_.cache.rope_tables(), name, &v1::RopeTable::name) > 0) return;
  v1::RopeTable& table = *layout_.cache.add_rope_tables();
  table.set_name(name);
  *table.mutable_spec() = frequencies;
  table.mutable_spec()->set_max_positions(spec().max_context());
}

void LayerBuilder::AddChunkBytes(uint64_t bytes, std::initializer_list<std::string_view> factors) {
  v1::SizeTerm& term = *layer_.add_chunk_bytes();
  term.set_bytes(bytes);
  for (const std::string_view factor : factors) term.add_factors(absl::StrCat("chunk.", factor));
}

const PoolView* LayerBuilder::Find(std::string_view role) const {
  for (const auto* views : {&views_, &shared_views_}) {
    const auto found = std::ranges::find(*views, role, &PoolView::role);
    if (found != views->end()) return &*found;
  }
  return nullptr;
}

void LayerBuilder::CheckChunk(v1::OpTemplate& list) {
  Op<v1::CheckChunk> op(list);
  op.In("positions").In("token_to_request");
  // In a window tokens need no slot, as an engine may give none to those that fall out of it.
  if (Main().pool == kContextPoolName) op.Slots(Main(), "valid");
  op.In("query_starts", "chunk.query_starts").In("seq_lens", "chunk.seq_lens");
  op.Out("requests_out", "table_rows").Out("places_out", "token_places");
  op.Out("valid_out", "token_valid");
  // Those three, the list's "lengths", and what aligning each of its outputs wastes.
  AddChunkBytes(4, {"requests"});
  AddChunkBytes(16, {"tokens"});
  AddChunkBytes(2048, {});
}

absl::Status LayerBuilder::Finish() {
  ABSL_RETURN_IF_ERROR(status_);
  AddPieces(config(), layer_);
  // Stored exports have a layer's rows before its state.
  std::ranges::stable_partition(
      views_, [&](const PoolView& added) { return !PoolNamed(added.pool).state(); });
  for (const PoolView& added : views_) {
    v1::LayerView& entry = *layer_.add_views();
    entry.set_role(added.role);
    entry.set_name(added.view.name());
    entry.set_pool(added.pool);
    ABSL_ASSIGN_OR_RETURN(v1::View view, runtime::CompleteView(added.view));
    v1::Pool& pool = PoolNamed(added.pool);
    const uint64_t stamps = spec().managed() ? 0 : runtime::StampBytes(view);
    pool.set_page_bytes(pool.page_bytes() + view.page_stride() + stamps);
    *layout_.cache.add_views() = std::move(view);
  }
  return absl::OkStatus();
}

bool HasHole(const v1::OpTemplate& list, std::string_view name) {
  return std::ranges::count(list.holes(), name, &v1::Hole::name) > 0;
}

v1::OpTemplate& AddVariant(v1::OpTemplate& list, std::string_view selector, std::string_view name,
                           absl::FunctionRef<bool(v1::OpTemplate&)> edit) {
  v1::OpTemplate& variant = *list.add_variants();
  variant.set_selector(selector);
  const uint32_t edited = std::ranges::find(list.holes(), name, &v1::Hole::name)->op();
  for (uint32_t op = 0; std::cmp_less(op, list.ops_size()); ++op) {
    if (op == edited && !edit(variant)) continue;
    for (const v1::Hole& hole : list.holes()) {
      if (hole.op() == op) (*variant.add_holes() = hole).set_op(variant.ops_size());
    }
    *variant.add_ops() = list.ops(static_cast<int>(op));
  }
  return variant;
}

}  // namespace attnprep::service
