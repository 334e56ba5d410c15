#include "service/model/model.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <initializer_list>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "kernels/common/step_layout.h"
#include "runtime/ops/step_shape.h"
#include "runtime/ops/view.h"
#include "service/model/budget.h"
#include "service/model/config.h"
#include "service/model/config_keys.h"
#include "service/model/pool_rule.h"
#include "service/model/templates.h"

namespace attnprep::service {
namespace {

constexpr uint32_t kMaxSequences = 1 << 16;
constexpr uint32_t kMaxStepSequences = 4096;
constexpr uint32_t kMaxStepTokens = 1 << 20;
constexpr uint32_t kMaxDraftTokens = 16;
constexpr uint64_t kMaxBudget = uint64_t{1} << 39;
constexpr uint64_t kMaxStepBytes = 1 << 30;

// The most that the slab's header takes, and that aligning one view or tensor wastes.
constexpr uint64_t kHeaderBytes = 4096;
constexpr uint64_t kAlignment = kernels::kPagesRowBytes;

absl::StatusOr<v1::ModelConfig> ReadSource(const v1::ModelSpec& spec) {
  if (!spec.has_preset() && !spec.has_config_json()) {
    return absl::InvalidArgumentError("preset or config_json must be set");
  }
  absl::StatusOr<v1::ModelConfig> config =
      spec.has_preset() ? PresetConfig(spec.preset()) : ParseModelConfig(spec.config_json());
  if (config.ok()) return config;
  return absl::InvalidArgumentError(
      absl::StrCat(spec.has_preset() ? "preset " : "config_json ", config.status().message()));
}

// Returns `value`, or `fallback` for 0. Puts the first value outside its range into `status`.
uint32_t Complete(std::string_view field, uint32_t value, uint32_t fallback, uint32_t least,
                  uint32_t most, absl::Status& status) {
  if (value == 0) return fallback;
  if (value >= least && value <= most) return value;
  status.Update(absl::InvalidArgumentError(
      absl::StrCat(field, " is ", value, ", but must be from ", least, " to ", most)));
  return fallback;
}

absl::Status CompleteFormats(const v1::ModelConfig& config, v1::ModelSpec& spec) {
  const v1::PageFormat packed =
      config.model_type() == kDeepSeekV4 ? v1::PAGE_FORMAT_KV584 : v1::PAGE_FORMAT_KV656;
  if (spec.kv_format() == v1::PAGE_FORMAT_UNSPECIFIED) spec.set_kv_format(packed);
  if (spec.kv_format() != packed && spec.kv_format() != v1::PAGE_FORMAT_BF16 &&
      spec.kv_format() != v1::PAGE_FORMAT_FP8) {
    return absl::InvalidArgumentError(absl::StrCat(
        "kv_format is ", v1::PageFormat_Name(spec.kv_format()), ", but ", config.model_type(),
        " takes ", v1::PageFormat_Name(packed), ", PAGE_FORMAT_BF16 or PAGE_FORMAT_FP8"));
  }
  if (spec.index_format() == v1::PAGE_FORMAT_UNSPECIFIED) {
    spec.set_index_format(v1::PAGE_FORMAT_INDEX_FP8);
  }
  if (spec.index_format() != v1::PAGE_FORMAT_INDEX_FP8 &&
      spec.index_format() != v1::PAGE_FORMAT_INDEX_MXFP4) {
    return absl::InvalidArgumentError(
        absl::StrCat("index_format is ", v1::PageFormat_Name(spec.index_format()),
                     ", but must be PAGE_FORMAT_INDEX_FP8 or PAGE_FORMAT_INDEX_MXFP4"));
  }
  if (!spec.has_hadamard()) spec.set_hadamard(config.model_type() == "glm5_next");
  return absl::OkStatus();
}

// Refuses attention that the layer calls would compute wrongly. The spec has its layers.
absl::Status CheckCausal(const v1::ModelConfig& config, v1::ModelSpec& spec) {
  const bool drafts =
      config.dspark() && spec.first_layer() + spec.layer_count() > config.num_hidden_layers();
  if (!config.vision() && !drafts) {
    spec.clear_causal_only();  // It changes nothing, so open_existing must not tell it apart.
    return absl::OkStatus();
  }
  if (spec.causal_only()) return absl::OkStatus();
  return absl::InvalidArgumentError(
      config.vision()
          ? "config_json is a vision checkpoint's, in which an image's tokens see each other both "
            "ways, but the layer calls are causal; set causal_only to serve text alone"
          : absl::StrCat("first_layer and layer_count reach DSpark's draft layers, in which a "
                         "block's tokens see each other both ways, but the layer calls are causal; "
                         "take only the first ",
                         config.num_hidden_layers(), " layers"));
}

// Users add YaRN to go past max_position_embeddings, and often leave that key as it was.
uint32_t LongestContext(const v1::ModelConfig& config) {
  const v1::RopeSpec& rope = config.has_compress_rope() ? config.compress_rope() : config.rope();
  const double stretched = rope.yarn().factor() * rope.yarn().original_max_positions();
  return static_cast<uint32_t>(
      std::clamp<double>(stretched, config.max_position_embeddings(), kMaxPositions));
}

absl::Status CompleteSpec(v1::Model& model) {
  const v1::ModelConfig& config = model.config();
  v1::ModelSpec& spec = *model.mutable_spec();
  spec.clear_source();
  spec.DiscardUnknownFields();
  ABSL_RETURN_IF_ERROR(CompleteFormats(config, spec));

  absl::Status status;
  const uint32_t heads = config.num_attention_heads();
  spec.set_tensor_parallel_size(
      Complete("tensor_parallel_size", spec.tensor_parallel_size(), 1, 1, heads, status));
  if (heads % spec.tensor_parallel_size() != 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("tensor_parallel_size is ", spec.tensor_parallel_size(),
                     ", which does not divide the model's ", heads, " heads"));
  }
  model.set_heads(heads / spec.tensor_parallel_size());
  // FlashMLA, which reads the packed formats, takes 64 or 128 heads.
  const bool flat =
      spec.kv_format() == v1::PAGE_FORMAT_BF16 || spec.kv_format() == v1::PAGE_FORMAT_FP8;
  spec.set_padded_heads(Complete("padded_heads", spec.padded_heads(),
                                 flat ? model.heads() : (model.heads() + 63) / 64 * 64,
                                 model.heads(), 1024, status));

  const uint32_t layers = config.layer_types_size();
  const uint32_t first = Complete("first_layer", spec.first_layer(), 0, 0, layers - 1, status);
  const uint32_t end = first < config.num_hidden_layers() ? config.num_hidden_layers() : layers;
  spec.set_layer_count(
      Complete("layer_count", spec.layer_count(), end - first, 1, layers - first, status));

  status.Update(CheckCausal(config, spec));

  spec.set_max_context(Complete("max_context", spec.max_context(), config.max_position_embeddings(),
                                1, LongestContext(config), status));
  spec.set_expected_context(Complete("expected_context", spec.expected_context(),
                                     std::min(8192U, spec.max_context()), 1, spec.max_context(),
                                     status));
  spec.set_max_sequences(
      Complete("max_sequences", spec.max_sequences(), 256, 1, kMaxSequences, status));
  spec.set_max_step_sequences(Complete("max_step_sequences", spec.max_step_sequences(),
                                       std::min(512U, spec.max_sequences()), 1, kMaxStepSequences,
                                       status));
  spec.set_max_step_tokens(
      Complete("max_step_tokens", spec.max_step_tokens(), 8192, 1, kMaxStepTokens, status));
  Complete("max_draft_tokens", spec.max_draft_tokens(), 0, 0, kMaxDraftTokens, status);
  Complete("expected_checkpoints", spec.expected_checkpoints(), 0, 0, kMaxSequences, status);
  if (spec.budget_bytes() > kMaxBudget) {
    status.Update(absl::InvalidArgumentError(
        absl::StrCat("budget_bytes is ", spec.budget_bytes(), ", but the limit is ", kMaxBudget)));
  }
  return status;
}

// Adds the layers of a complete spec, with their pools, views, tables and weights. The pools have
// no pages yet.
class LayerPlanner {
 public:
  explicit LayerPlanner(ModelLayout& layout)
      : model_(layout.model),
        spec_(model_.spec()),
        config_(model_.config()),
        layout_(layout.cache) {}

  absl::Status Run() {
    // Index keys come 64 to a page, which is what DeepGEMM takes.
    Pool("context", 64 * config_.index_ratio());
    for (uint32_t i = spec_.first_layer(); i < spec_.first_layer() + spec_.layer_count(); ++i) {
      const v1::LayerType type = config_.layer_types(static_cast<int>(i));
      if (type == v1::LAYER_TYPE_UNSPECIFIED) continue;
      layer_ = model_.add_layers();
      layer_->set_index(i);
      layer_->set_type(type);
      layer_->set_ratio(type == v1::LAYER_TYPE_RATIO4     ? 4
                        : type == v1::LAYER_TYPE_RATIO128 ? 128
                                                          : 1);
      if (!spec_.engine_norms()) Weight("kv_norm", {512});
      config_.model_type() == kDeepSeekV4 ? AddV4() : AddLatent();
    }
    if (model_.layers().empty()) {
      return absl::InvalidArgumentError(absl::StrCat("first_layer ", spec_.first_layer(),
                                                     " and layer_count ", spec_.layer_count(),
                                                     " leave no layer with sparse attention"));
    }
    return status_;
  }

 private:
  void AddV4() {
    const bool compressed = layer_->ratio() > 1;
    compressed ? Rope("compress_rope", config_.compress_rope()) : Rope("rope", config_.rope());
    const uint32_t history = config_.sliding_window() - 1;
    View("window", Pool("window", 64, 1, history, history), spec_.kv_format(), 0);
    if (!compressed) return;
    View("compressed", Pool("context"), spec_.kv_format(), 0, layer_->ratio());
    Weight("compress_norm", {512});
    if (layer_->ratio() == 128) {
      Weight("ape", {128, 512});
      if (spec_.row_state()) {
        View("state", Pool("state128", 8, 128, 0, 127), v1::PAGE_FORMAT_STATE, 1024);
      } else {
        View("state", Pool("state128", 1, 128, 0, 1), v1::PAGE_FORMAT_ONLINE_STATE, 0);
      }
      return;
    }
    layer_->set_top_k(config_.index_topk());
    View("index", Pool("context"), spec_.index_format(), 0, 4);
    View("state", Pool("state4", 4, 4, 4, 7), v1::PAGE_FORMAT_STATE, 2048);
    View("index_state", Pool("state4"), v1::PAGE_FORMAT_STATE, 512);
    Weight("ape", {4, 1024});
    Weight("index_ape", {4, 256});
    Weight("index_compress_norm", {128});
  }

  void AddLatent() {
    if (config_.has_rope()) Rope("rope", config_.rope());
    const bool packed = spec_.kv_format() == v1::PAGE_FORMAT_KV656;
    View("kv", Pool("context"), spec_.kv_format(), packed ? 0 : 512 + config_.qk_rope_head_dim());
    layer_->set_top_k(config_.index_topk() / config_.index_ratio());
    if (layer_->type() == v1::LAYER_TYPE_SHARED_INDEX) return;
    View("index", Pool("context"), spec_.index_format(), 0, config_.index_ratio());
    if (!spec_.engine_norms()) {
      Weight("index_norm", {128});
      Weight("index_norm_bias", {128});
    }
    if (config_.index_ratio() == 1) return;
    View("index_state", Pool("state4", 4, 4, 0, 3), v1::PAGE_FORMAT_STATE, 256);
    Weight("index_ape", {4, 128});
  }

  // Finds or adds a pool.
  v1::Pool& Pool(std::string_view name, uint32_t page_tokens = 0, uint32_t group = 0,
                 uint32_t overlap = 0, uint32_t history = 0) {
    for (v1::Pool& pool : *model_.mutable_pools()) {
      if (pool.name() == name) return pool;
    }
    v1::Pool& pool = *model_.add_pools();
    pool.set_name(name);
    pool.set_page_tokens(page_tokens);
    pool.set_group(group);
    pool.set_overlap(overlap);
    pool.set_history(history);
    pool.set_state(name.starts_with("state"));
    return pool;
  }

  void View(std::string_view role, v1::Pool& pool, v1::PageFormat format, uint32_t width,
            uint32_t ratio = 1) {
    v1::LayerView& entry = *layer_->add_views();
    entry.set_role(role);
    entry.set_name(LayerName(*layer_, role));
    entry.set_pool(pool.name());
    v1::View view;
    view.set_name(entry.name());
    view.set_format(format);
    view.set_width(width);
    view.set_page_rows(pool.page_tokens() / ratio);
    view.set_pages(1);
    view.set_hadamard(role == "index" && spec_.hadamard());
    absl::StatusOr<v1::View> complete = runtime::CompleteView(view);
    status_.Update(complete.status());
    if (!complete.ok()) return;
    const uint64_t stamps = spec_.managed() ? 0 : runtime::StampBytes(*complete);
    pool.set_page_bytes(pool.page_bytes() + complete->page_stride() + stamps);
    *layout_.add_views() = *std::move(complete);
  }

  void Weight(std::string_view name, std::initializer_list<int64_t> shape) {
    layer_->add_weights(name);
    v1::Weight& weight = *layout_.add_weights();
    weight.set_name(LayerName(*layer_, name));
    weight.set_dtype(v1::DATA_TYPE_FLOAT32);
    weight.mutable_shape()->Assign(shape.begin(), shape.end());
  }

  void Rope(std::string_view name, const v1::RopeSpec& frequencies) {
    layer_->set_rope_table(name);
    if (std::ranges::count(layout_.rope_tables(), name, &v1::RopeTable::name) > 0) return;
    v1::RopeTable& table = *layout_.add_rope_tables();
    table.set_name(name);
    *table.mutable_spec() = frequencies;
    table.mutable_spec()->set_max_positions(spec_.max_context());
  }

  v1::Model& model_;
  const v1::ModelSpec& spec_;
  const v1::ModelConfig& config_;
  v1::CacheLayout& layout_;
  v1::Layer* layer_ = nullptr;
  absl::Status status_;
};

uint64_t StepBytes(const v1::StepShape& shape) {
  return kernels::LayOutSteps(runtime::ToStepShape(shape)).bytes;
}

// The pools' pages are still unknown, and do not change the buffers' size.
absl::StatusOr<v1::StepShape> PlanSteps(const ModelLayout& layout) {
  const v1::ModelSpec& spec = layout.model.spec();
  v1::StepShape shape;
  shape.set_rows(spec.max_sequences());
  shape.set_sequences(spec.max_step_sequences());
  shape.set_tokens(spec.max_step_tokens());
  shape.set_views(layout.cache.views_size());
  // For each sequence: its whole context table, as after a fork; and in the other pools what it
  // needs at its start, at a checkpoint and at its end, or a page for each draft token.
  uint64_t entries = 0;
  for (const v1::Pool& pool : layout.model.pools()) {
    const PoolRule rule = PoolRule::Of(pool);
    const uint32_t step_pages = pool.state() ? 0 : rule.Pages(spec.max_step_tokens());
    const uint32_t width = pool.group() == 0 ? rule.Pages(spec.max_context())
                                             : std::bit_ceil(rule.MostNeeded() + step_pages);
    entries += pool.group() == 0 ? width : 3 * rule.MostNeeded() + kMaxDraftTokens;
    v1::StepPool& step_pool = *shape.add_pools();
    step_pool.set_page_tokens(pool.page_tokens());
    step_pool.set_table_width(width);
    step_pool.set_state(pool.state());
  }
  entries = entries * spec.max_step_sequences() + spec.max_step_tokens();
  shape.set_entries(static_cast<uint32_t>(std::min(entries, kMaxStepBytes)));
  if (StepBytes(shape) > kMaxStepBytes) {
    return absl::InvalidArgumentError(
        absl::StrCat("max_context ", spec.max_context(), ", max_sequences ", spec.max_sequences(),
                     " and max_step_sequences ", spec.max_step_sequences(),
                     " make block tables of over 1 GiB; lower one of them"));
  }
  return shape;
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

// Returns where the views end.
uint64_t PlaceViews(ModelLayout& layout) {
  uint64_t offset = 0;
  int next = 0;
  for (const v1::Layer& layer : layout.model.layers()) {
    for (const v1::LayerView& entry : layer.views()) {
      v1::View& view = *layout.cache.mutable_views(next++);
      view.set_pages(
          std::ranges::find(layout.model.pools(), entry.pool(), &v1::Pool::name)->pages());
      view.set_offset(offset);
      offset += (view.pages() * view.page_stride() + kAlignment - 1) / kAlignment * kAlignment;
    }
  }
  return offset;
}

}  // namespace

absl::StatusOr<ModelLayout> LayOutModel(const v1::ModelSpec& spec) {
  ModelLayout layout;
  ABSL_ASSIGN_OR_RETURN(*layout.model.mutable_config(), ReadSource(spec));
  *layout.model.mutable_spec() = spec;
  ABSL_RETURN_IF_ERROR(CompleteSpec(layout.model));
  ABSL_RETURN_IF_ERROR(LayerPlanner(layout).Run());

  v1::StepShape shape;
  if (spec.managed()) {
    ABSL_ASSIGN_OR_RETURN(shape, PlanSteps(layout));
    v1::Weight& steps = *layout.cache.add_weights();
    steps.set_name(kStepsTensor);
    steps.set_dtype(v1::DATA_TYPE_UINT8);
    steps.add_shape(static_cast<int64_t>(StepBytes(shape)));
  }
  ABSL_RETURN_IF_ERROR(SplitBudget(FixedBytes(layout.cache), layout.model));
  const uint64_t pages_bytes = PlaceViews(layout);

  AddLayerTemplates(layout.model);
  if (spec.managed()) {
    for (int p = 0; p < shape.pools_size(); ++p) {
      shape.mutable_pools(p)->set_pages(layout.model.pools(p).pages());
    }
    AddStepTemplates(shape, pages_bytes, layout.model);
  }
  return layout;
}

}  // namespace attnprep::service
