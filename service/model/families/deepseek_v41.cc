// DeepSeek-V4.1: V4's window in every layer, beside compressed rows that a few layers store and the
// layers after them read.
#include <algorithm>
#include <iterator>
#include <optional>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "service/model/config_parts.h"
#include "service/model/family.h"
#include "service/model/parts/parts.h"

namespace attnprep::service::deepseek_v41 {
namespace {

std::string FlashFile() {
  std::string ratios;
  for (int i = 0; i < 40; ++i) absl::StrAppend(&ratios, i < 2 ? 0 : (i < 20 ? 2 : 1), ", ");
  return absl::StrFormat(
      R"({"model_type": "deepseek_v41", "num_hidden_layers": 40, "num_nextn_predict_layers": 3,
          "dspark_block_size": 5, "compress_ratios": [%s0, 0, 0],
          "kv_source_layer_ids": [2, 8, 14, 20],
          "index_source_layer_ids": [2, 8, 14, 20, 24, 28, 32, 36],
          "candidate_source_layer_id": 20, "candidate_topk_blocks": 2048, "candidate_block_size": 8,
          "num_attention_heads": 64, "head_dim": 512, "qk_rope_head_dim": 64, "index_n_heads": 32,
          "index_head_dim": 128, "index_topk": 512, "sliding_window": 128, "rms_norm_eps": 1e-20,
          "max_position_embeddings": 1048576, "rope_theta": 10000, "compress_rope_theta": 160000,
          "rope_scaling": {"type": "yarn", "factor": 16,
                           "original_max_position_embeddings": 65536}})",
      ratios);
}

using Sources = google::protobuf::RepeatedField<uint32_t>;

// The last one at or before `layer`.
std::optional<uint32_t> SourceOf(const Sources& sources, uint32_t layer) {
  const auto after = std::ranges::upper_bound(sources, layer);
  return after == sources.begin() ? std::nullopt : std::optional(*std::prev(after));
}

void ReadCandidates(const Keys& keys, v1::ModelConfig& config) {
  const char* source_key = "candidate_source_layer_id";
  if (!keys.Has(source_key) || keys.Is(source_key, -1)) return;
  const uint32_t source = keys.Integer(source_key, 0, config.num_hidden_layers() - 1);
  config.set_candidate_source_layer_id(source);
  config.set_candidate_topk_blocks(keys.Integer("candidate_topk_blocks", 1, 2048));
  config.set_candidate_block_size(keys.Integer("candidate_block_size", 1, 64));
  if (SourceOf(config.index_source_layer_ids(), source) != source) {
    keys.Fail(source_key, "is not one of index_source_layer_ids");
  }
  if (SourceOf(config.kv_source_layer_ids(), kMaxLayers) > source) {
    keys.Fail(source_key, "comes before a KV source, whose rows its blocks do not describe");
  }
  if (config.candidate_topk_blocks() * config.candidate_block_size() < config.index_topk()) {
    keys.Fail("candidate_topk_blocks", "gives fewer rows than index_topk");
  }
}

// A layer's rows and its top-k must both be of its own ratio, and the top-k of those very rows.
void CheckSources(const Keys& keys, const v1::ModelConfig& config) {
  for (int i = 0; i < config.layer_types_size(); ++i) {
    const std::optional<uint32_t> rows = SourceOf(config.kv_source_layer_ids(), i);
    const std::optional<uint32_t> top_k = SourceOf(config.index_source_layer_ids(), i);
    const auto fail = [&](const char* key, const char* problem) {
      keys.Fail(key, absl::StrCat(problem, " layer ", i));
    };
    if (config.layer_types(i) == v1::LAYER_TYPE_WINDOW) {
      if (rows == i) fail("kv_source_layer_ids", "names the window-only");
      if (top_k == i) fail("index_source_layer_ids", "names the window-only");
    } else if (!rows || config.layer_types(static_cast<int>(*rows)) != config.layer_types(i)) {
      fail("kv_source_layer_ids", "gives no rows of its ratio to");
    } else if (top_k < rows) {
      fail("index_source_layer_ids", "gives no top-k of its KV source's rows to");
    }
  }
}

// It sees images too, but causally.
void Read(const Keys&, const Keys& keys, v1::ModelConfig& config) {
  ReadIndexer(keys, 1, config);
  ReadLimits(keys, config);
  ReadWindow(keys, config);
  if (keys.Truthy("num_nextn_predict_layers")) config.set_dspark(true);
  const uint32_t layers = config.num_hidden_layers();
  SetLayerTypes(
      keys,
      keys.List(
          "compress_ratios", layers,
          {{0, v1::LAYER_TYPE_WINDOW}, {1, v1::LAYER_TYPE_RATIO1}, {2, v1::LAYER_TYPE_RATIO2}}),
      v1::LAYER_TYPE_WINDOW, config);
  for (const uint32_t i : keys.LayerNumbers("kv_source_layer_ids", layers)) {
    config.add_kv_source_layer_ids(i);
  }
  for (const uint32_t i : keys.LayerNumbers("index_source_layer_ids", layers)) {
    config.add_index_source_layer_ids(i);
  }
  CheckSources(keys, config);
  ReadCandidates(keys, config);
}

void AddCompressedRows(LayerBuilder& layer, uint32_t ratio) {
  const uint32_t index = layer.layer().index();
  const uint32_t source = SourceOf(layer.config().kv_source_layer_ids(), index).value_or(index);
  layer.layer().set_index_ratio(ratio);
  if (source == index) {
    AddCompressedLatent(layer, ratio);
  } else {
    layer.SetRatio(ratio);
    layer.ShareView("compressed", source, ratio);
  }
  const PoolView& keys =
      source == index ? AddLatentKeys(layer) : layer.ShareView("index", source, ratio);
  if (SourceOf(layer.config().index_source_layer_ids(), index) == index) AddIndexer(layer, keys);
}

void AddLayer(LayerBuilder& layer) {
  const v1::ModelConfig& config = layer.config();
  const bool window_only = layer.type() == v1::LAYER_TYPE_WINDOW;
  layer.UseRope(window_only ? "rope" : "compress_rope",
                window_only ? config.rope() : config.compress_rope());
  AddWindow(layer, QueryNorm::kNone);
  if (!window_only) AddCompressedRows(layer, layer.type() == v1::LAYER_TYPE_RATIO2 ? 2 : 1);
  AddWindowReads(layer);
  const bool drafts = layer.layer().index() >= config.num_hidden_layers();
  if (drafts && window_only && config.block_window()) AddDraftBlocks(layer);
}

const bool kRegistered = RegisterFamily({
    .model_types = {"deepseek_v41"},
    .presets = {{"deepseek-v4.1-flash", FlashFile()}},
    .keys = "candidate_block_size candidate_source_layer_id candidate_topk_blocks compress_ratios",
    .read = Read,
    .kv_formats = {v1::PAGE_FORMAT_KV584, v1::PAGE_FORMAT_KV528, v1::PAGE_FORMAT_BF16,
                   v1::PAGE_FORMAT_FP8},
    .mixed_formats = {{v1::PAGE_FORMAT_KV528, v1::PAGE_FORMAT_KV288}},
    .page_tokens = {64, 128},
    .add_layer = AddLayer,
});

}  // namespace

}  // namespace attnprep::service::deepseek_v41
