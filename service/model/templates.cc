#include "service/model/templates.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "kernels/common/step_layout.h"
#include "runtime/ops/view.h"
#include "service/model/config.h"

namespace attnprep::service {
namespace {

constexpr float kIndexKeyEps = 1e-6F;  // The models fix it, whatever rms_norm_eps says.

// Adds an operation to a template, and then its holes. Fields are dotted paths within it.
class Op {
 public:
  Op(v1::OpTemplate& list, std::string_view kind)
      : list_(list), kind_(kind), index_(list.ops_size()), op_(*list.add_ops()) {}

  v1::Operation* operator->() { return &op_; }

  Op& In(std::string_view field, std::string_view name) {
    Hole(field, name);
    return *this;
  }
  Op& In(std::string_view name) { return In(name, name); }
  Op& Optional(std::string_view field, std::string_view name) {
    Hole(field, name).set_optional(true);
    return *this;
  }
  Op& Out(std::string_view field, std::string_view name) {
    v1::Hole& hole = Hole(field, name);
    hole.set_optional(true);
    hole.set_output(true);
    return *this;
  }
  // `ref` is the operation's ViewRef at `field`.
  Op& View(v1::ViewRef* ref, const v1::LayerView& view, std::string_view field = "view") {
    ref->set_name(view.name());
    return In(absl::StrCat(field, ".cache"), "cache");
  }
  Op& Table(const v1::LayerView& view, std::string_view field = "block_table") {
    return In(field, absl::StrCat(view.pool(), ".table"));
  }
  Op& Slots(const v1::LayerView& view, std::string_view field = "slots") {
    return In(field, absl::StrCat(view.pool(), ".slots"));
  }

 private:
  v1::Hole& Hole(std::string_view field, std::string_view name) {
    v1::Hole& hole = *list_.add_holes();
    hole.set_op(index_);
    hole.add_path(kind_);
    for (const std::string_view part : absl::StrSplit(field, '.')) hole.add_path(part);
    hole.set_name(name);
    return hole;
  }

  v1::OpTemplate& list_;
  const std::string_view kind_;
  const int index_;
  v1::Operation& op_;
};

// Writes the templates of one layer, and those of the step that the layer needs.
class LayerWriter {
 public:
  LayerWriter(const v1::Model& model, v1::Layer& layer)
      : model_(model),
        spec_(model.spec()),
        config_(model.config()),
        layer_(layer),
        v4_(config_.model_type() == kDeepSeekV4) {}

  void WriteLayer() {
    v4_ ? InsertV4() : InsertLatent();
    if (FindRole(layer_, "compressed") != nullptr) Compress("compressed", "state", "");
    if (FindRole(layer_, "index") != nullptr) {
      if (v4_) {
        Compress("index", "index_state", "index_");
      } else {
        config_.index_ratio() > 1 ? PoolIndexKeys() : InsertIndexKeys();
      }
      IndexQuery();
      CheckChunk(*layer_.mutable_prefill_keys());
      GatherIndexKeys();
    }
    if (!v4_) {
      Remap(*layer_.mutable_decode(), /*prefill=*/false);
      CheckChunk(*layer_.mutable_prefill());
      GatherPacked();
      Remap(*layer_.mutable_prefill(), /*prefill=*/true);
      return;
    }
    if (layer_.type() == v1::LAYER_TYPE_RATIO4) GlobalTopK();
    CheckChunk(*layer_.mutable_prefill());
    GatherPadded();
  }

  void WriteRowSlots(v1::OpTemplate& step, std::string_view role) {
    Op op(step, "compressed_slots");
    v1::CompressedSlots& m = *op->mutable_compressed_slots();
    m.set_ratio(Ratio());
    IndexMap(op, m, Role(role)).In("positions").Out("slots_out", RowSlots());
  }

  void WriteWindowIndices(v1::OpTemplate& step) {
    Op op(step, "window_indices");
    v1::WindowIndices& m = *op->mutable_window_indices();
    m.set_window(config_.sliding_window());
    IndexMap(op, m, Role("window")).In("positions");
    op.Out("slots_out", "window_indices").Out("lengths_out", "window_lengths");
  }

  void WriteRatio128Indices(v1::OpTemplate& step) {
    Op op(step, "compressed_indices");
    v1::CompressedIndices& m = *op->mutable_compressed_indices();
    m.set_ratio(128);
    m.set_width(((spec_.max_context() + 127) / 128 + 127) / 128 * 128);
    IndexMap(op, m, Role("compressed")).In("positions").Optional("width", "ratio128_width");
    op.Out("slots_out", "ratio128_indices").Out("lengths_out", "ratio128_lengths");
  }

 private:
  const v1::LayerView& Role(std::string_view role) const {
    const v1::LayerView* view = FindRole(layer_, role);
    CHECK(view != nullptr) << role;
    return *view;
  }
  // Every token but padding has a slot in it.
  const v1::LayerView& Main() const { return Role(v4_ ? "window" : "kv"); }
  std::string Weight(std::string_view name) const { return LayerName(layer_, name); }
  uint32_t Ratio() const { return v4_ ? layer_.ratio() : config_.index_ratio(); }
  std::string RowSlots() const { return absl::StrCat("ratio", Ratio(), ".slots"); }
  bool Fp8() const { return spec_.kv_format() == v1::PAGE_FORMAT_FP8; }
  bool Fused() const { return !spec_.engine_norms(); }

  Op& Rotate(Op& op) const { return op.In("positions").In("rope_table", layer_.rope_table()); }
  void KvScale(Op& op) const {
    if (Fp8()) op.Optional("kv_scale", "kv_scale");
  }

  // One table serves all views of a pool, so the size of its entries is in tokens.
  template <typename Message>
  Op& Lookup(Op& op, Message& m, const v1::LayerView& view) const {
    if (view.role() == "compressed" || view.role() == "index")
      m.mutable_block_table()->set_ratio(Ratio());
    return op.View(m.mutable_view(), view).Table(view);
  }

  template <typename Message>
  Op& IndexMap(Op& op, Message& m, const v1::LayerView& view) const {
    return Lookup(op, m, view).In("token_to_request").Slots(Main(), "valid");
  }

  // V4's tokens need no slot, as an engine may give none to those that fall out of the window.
  void CheckChunk(v1::OpTemplate& list) const {
    Op op(list, "check_chunk");
    op->mutable_check_chunk();
    op.In("positions").In("token_to_request");
    if (!v4_) op.Slots(Main(), "valid");
    op.In("query_starts", "chunk.query_starts").In("seq_lens", "chunk.seq_lens");
    op.Out("requests_out", "table_rows").Out("places_out", "token_places");
    op.Out("valid_out", "token_valid");
  }

  void State(Op& op, v1::CompressorState& state, const v1::LayerView& view) const {
    state.set_rollback_tokens(spec_.max_draft_tokens());
    state.set_prefix_block(model_.pools(0).page_tokens());
    op.View(state.mutable_view(), view, "state.view");
    op.Slots(view, "state.slots").Table(view, "state.block_table");
    op.In("token_to_request").In("slots", RowSlots());
  }

  void InsertV4() {
    Op op(*layer_.mutable_prepare(), "qnorm_rope_kv_insert");
    v1::QNormRopeKvInsert& m = *op->mutable_qnorm_rope_kv_insert();
    m.set_eps(config_.rms_norm_eps());
    m.set_padded_heads(spec_.padded_heads());
    Rotate(op).In("q").In("kv").View(m.mutable_view(), Main()).Slots(Main()).Out("q_out", "q_out");
    if (Fused()) op.In("kv_norm_weight", Weight("kv_norm"));
    if (Fp8()) op.Optional("q_scale_inv", "q_scale_inv");
    KvScale(op);
  }

  void InsertLatent() {
    const bool rotary = config_.qk_rope_head_dim() > 0;
    Op insert(*layer_.mutable_prepare(), "mla_insert");
    v1::MlaInsert& m = *insert->mutable_mla_insert();
    m.set_eps(config_.rms_norm_eps());
    insert.In("latent").View(m.mutable_view(), Main()).Slots(Main());
    if (Fused()) insert.In("norm_weight", Weight("kv_norm")).Optional("eps", "kv_norm_eps");
    if (rotary) insert.In("k_rope");
    if (rotary && Fused()) Rotate(insert);
    KvScale(insert);

    Op pack(*layer_.mutable_prepare(), "pack_query");
    v1::PackQuery& query = *pack->mutable_pack_query();
    query.set_padded_heads(spec_.padded_heads());
    query.set_pad_rope(!rotary && spec_.kv_format() == v1::PAGE_FORMAT_KV656);
    pack.In("q_nope").Slots(Main(), "valid").Out("q_out", "q_out");
    if (rotary) pack.In("q_rope");
    if (rotary && Fused()) Rotate(pack);
    if (Fp8()) {
      query.set_q_scale(1);
      pack.Optional("q_scale", "q_scale");
    }
  }

  void Compress(std::string_view role, std::string_view state_role, std::string_view prefix) {
    Op op(*layer_.mutable_prepare(), "compress");
    v1::Compress& m = *op->mutable_compress();
    m.set_ratio(layer_.ratio());
    m.set_eps(config_.rms_norm_eps());
    m.set_ape_by_member(spec_.ape_by_member() && layer_.ratio() == 4);
    Rotate(op).In("kv_score", absl::StrCat(prefix, "kv_score")).View(m.mutable_view(), Role(role));
    op.In("ape", Weight(absl::StrCat(prefix, "ape")));
    op.In("norm_weight", Weight(absl::StrCat(prefix, "compress_norm")));
    State(op, *m.mutable_state(), Role(state_role));
    if (prefix.empty()) KvScale(op);
  }

  template <typename Message>
  void IndexKeys(Op& op, Message& m) const {
    m.set_eps(kIndexKeyEps);
    op.In("k", "index_k").View(m.mutable_view(), Role("index"));
    if (!Fused()) return;
    op.In("norm_weight", Weight("index_norm")).In("norm_bias", Weight("index_norm_bias"));
  }

  void InsertIndexKeys() {
    Op op(*layer_.mutable_prepare(), "index_key_insert");
    v1::IndexKeyInsert& m = *op->mutable_index_key_insert();
    IndexKeys(op, m);
    op.Slots(Main());
    if (!Fused()) return;
    m.set_rotation(config_.index_rotation());
    Rotate(op);
  }

  void PoolIndexKeys() {
    Op op(*layer_.mutable_prepare(), "pool_index_keys");
    v1::PoolIndexKeys& m = *op->mutable_pool_index_keys();
    IndexKeys(op, m);
    op.In("gate", "index_gate").In("ape", Weight("index_ape")).In("positions");
    State(op, *m.mutable_state(), Role("index_state"));
  }

  void IndexQuery() {
    Op op(*layer_.mutable_prepare(), "index_query");
    v1::IndexQuery& m = *op->mutable_index_query();
    m.set_rotation(config_.index_rotation());
    // Not left to the tensor's shape, so that an engine may split the indexer's heads among ranks.
    m.set_head_scale(static_cast<float>(1 / std::sqrt(config_.index_n_heads())));
    op.In("q", "index_q").In("weights", "index_weights").View(m.mutable_view(), Role("index"));
    op.Slots(Main(), "valid")
        .Out("values_out", "index_q_out")
        .Out("weights_out", "index_weights_out");
    if (config_.index_rotation() != v1::ROTATION_UNSPECIFIED) Rotate(op);
    if (spec_.index_format() == v1::PAGE_FORMAT_INDEX_MXFP4) {
      op.Out("scales_out", "index_q_scales");
    }
  }

  void GatherIndexKeys() {
    Op op(*layer_.mutable_prefill_keys(), "gather_index_keys");
    Lookup(op, *op->mutable_gather_index_keys(), Role("index"));
    op.In("requests", "table_rows").In("row_starts", "chunk.key_starts");
    op.In("rows", "chunk.keys")
        .Out("values_out", "index_keys")
        .Out("scales_out", "index_key_scales");
  }

  void GlobalTopK() {
    Op op(*layer_.mutable_decode(), "global_topk");
    v1::GlobalTopK& m = *op->mutable_global_topk();
    m.set_pad_to(64);
    m.set_ratio(Ratio());
    IndexMap(op, m, Role("compressed")).In("indices", "top_k").In("positions");
    op.Out("slots_out", "indices").Out("lengths_out", "lengths");
  }

  void Remap(v1::OpTemplate& list, bool prefill) {
    const bool pooled = config_.index_ratio() > 1;
    const std::string valid = prefill ? "token_valid" : Main().pool() + ".slots";
    if (pooled) {
      Op expand(list, "expand_pools");
      expand->mutable_expand_pools();
      expand.In("pools", "top_k").In("positions").In("valid", valid);
      expand.Out("indices_out", "top_k_tokens");
    }
    Op op(list, "remap_indices");
    v1::RemapIndices& m = *op->mutable_remap_indices();
    m.set_pad_to(128);
    m.set_compact(true);
    Lookup(op, m, Main()).In("token_to_request").In("positions").In("valid", valid);
    op.In("indices", pooled ? "top_k_tokens" : "top_k");
    op.Out("slots_out", "indices").Out("lengths_out", "lengths");
    if (prefill) {
      op.In("prefill_request", "token_places").In("prefill_starts", "chunk.row_starts");
      return;
    }
    // FlashInfer, which reads the plain formats, takes no empty row without a rotary part.
    m.set_raise_lengths(config_.qk_rope_head_dim() == 0 &&
                        spec_.kv_format() != v1::PAGE_FORMAT_KV656);
    op.Optional("raise_lengths", "safe_lengths");
  }

  template <typename Message>
  void Gather(Op& op, Message& m, const v1::LayerView& view) const {
    Lookup(op, m, view).Out("out", "gathered_kv");
    op.In("requests", "table_rows").In("seq_lens", "chunk.seq_lens");
    KvScale(op);
  }

  void GatherPacked() {
    Op op(*layer_.mutable_prefill(), "gather_packed");
    Gather(op, *op->mutable_gather_packed(), Main());
    op.In("row_starts", "chunk.row_starts").In("rows", "chunk.rows");
  }

  void GatherPadded() {
    v1::OpTemplate& list = *layer_.mutable_prefill();
    if (layer_.ratio() > 1) {
      Op compressed(list, "gather_padded");
      compressed->mutable_gather_padded()->set_ratio(layer_.ratio());
      Gather(compressed, *compressed->mutable_gather_padded(), Role("compressed"));
      compressed.In("out_rows", "chunk.request_rows");
    }
    Op window(list, "gather_padded");
    Gather(window, *window->mutable_gather_padded(), Main());
    window.In("out_rows", "chunk.request_rows").In("offset", "chunk.window_offset");
    window.In("gather_lens", "chunk.gather_lens");

    Op op(list, "combine_topk_window");
    v1::CombineTopKWindow& m = *op->mutable_combine_topk_window();
    m.set_ratio(layer_.ratio());
    m.set_window(config_.sliding_window());
    op.In("query_starts", "chunk.query_starts").In("seq_lens", "chunk.seq_lens");
    op.In("gather_lens", "chunk.gather_lens").In("request_rows", "chunk.request_rows");
    op.In("window_offset", "chunk.window_offset").In("valid", "token_valid");
    op.Out("indices_out", "indices").Out("lengths_out", "lengths");
    if (layer_.type() == v1::LAYER_TYPE_RATIO4) {
      op.In("indices", "top_k");
    } else {
      // Without selection a token takes all compressed rows, of which there are at most that many.
      op.In("tokens", "chunk.tokens").In("top_k", "chunk.window_offset");
    }
  }

  const v1::Model& model_;
  const v1::ModelSpec& spec_;
  const v1::ModelConfig& config_;
  v1::Layer& layer_;
  const bool v4_;
};

void WritePadding(v1::Model& model) {
  for (const v1::Pool& pool : model.pools()) {
    // V4 finds the slots of its compressed rows by itself.
    if (pool.name() == "context" && model.config().model_type() == kDeepSeekV4) continue;
    const std::string slots = pool.name() + ".slots";
    Op op(*model.mutable_padding(), "drop_padding");
    op->mutable_drop_padding();
    op.In("slots", slots).In("tokens", "batch.tokens").Optional("token_count", "token_count");
    op.Out("slots_out", slots);
  }
}

template <typename Message>
void WriteStepBuffers(Op& op, Message& m, const v1::StepShape& shape, uint64_t pages_bytes) {
  *m.mutable_shape() = shape;
  m.mutable_pages()->set_dtype(v1::DATA_TYPE_UINT8);
  m.mutable_pages()->add_shape(static_cast<int64_t>(pages_bytes / kernels::kPagesRowBytes));
  m.mutable_pages()->add_shape(kernels::kPagesRowBytes);
  op.In("steps", kStepsTensor).In("pages.region", "cache").In("records", runtime::kRecordsTensor);
}

}  // namespace

std::string LayerName(const v1::Layer& layer, std::string_view part) {
  return absl::StrCat("layers.", layer.index(), ".", part);
}

const v1::LayerView* FindRole(const v1::Layer& layer, std::string_view role) {
  const auto it = std::ranges::find(layer.views(), role, &v1::LayerView::role);
  return it == layer.views().end() ? nullptr : &*it;
}

void AddLayerTemplates(v1::Model& model) {
  if (!model.spec().managed()) WritePadding(model);
  // The layers of a type have the same pages and rows, so the first one's maps serve them all.
  std::vector<v1::LayerType> seen;
  for (v1::Layer& layer : *model.mutable_layers()) {
    LayerWriter writer(model, layer);
    writer.WriteLayer();
    if (seen.empty() && model.config().sliding_window() > 0) {
      writer.WriteWindowIndices(*model.mutable_decode_step());
    }
    if (std::ranges::find(seen, layer.type()) != seen.end()) continue;
    seen.push_back(layer.type());
    if (layer.ratio() > 1) {
      writer.WriteRowSlots(*model.mutable_step(), "compressed");
    } else if (FindRole(layer, "index_state") != nullptr) {
      writer.WriteRowSlots(*model.mutable_step(), "index");
    }
    if (layer.ratio() == 128) writer.WriteRatio128Indices(*model.mutable_decode_step());
  }
}

void AddStepTemplates(const v1::StepShape& shape, uint64_t pages_bytes, v1::Model& model) {
  Op begin(*model.mutable_begin_step(), "begin_step");
  WriteStepBuffers(begin, *begin->mutable_begin_step(), shape, pages_bytes);
  begin.Optional("step", "batch.step");

  Op end(*model.mutable_end_step(), "end_step");
  WriteStepBuffers(end, *end->mutable_end_step(), shape, pages_bytes);
  end.Optional("own_kernels", "own_kernels");
}

}  // namespace attnprep::service
