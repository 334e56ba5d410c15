// DeepSeek-V3.2 and GLM-5: latent attention over the tokens that an indexer selects.
#include <algorithm>
#include <string>

#include "absl/strings/str_format.h"
#include "service/model/config_parts.h"
#include "service/model/family.h"
#include "service/model/parts/parts.h"

namespace attnprep::service::deepseek_v32 {
namespace {

constexpr char kV32File[] =
    R"({"model_type": "deepseek_v32", "num_hidden_layers": 61, "num_nextn_predict_layers": 1,
    "num_attention_heads": 128, "kv_lora_rank": 512, "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128, "index_n_heads": 64, "index_head_dim": 128,
    "index_topk": 2048, "rms_norm_eps": 1e-6, "max_position_embeddings": 163840,
    "rope_theta": 10000,
    "rope_scaling": {"type": "yarn", "factor": 40, "mscale": 1, "mscale_all_dim": 1,
                     "original_max_position_embeddings": 4096}})";

std::string GlmFile(int rope_theta, int positions, int index_topk_freq) {
  return absl::StrFormat(
      R"({"model_type": "glm_moe_dsa", "num_hidden_layers": 78, "num_nextn_predict_layers": 1,
          "num_attention_heads": 64, "kv_lora_rank": 512, "qk_rope_head_dim": 64,
          "qk_nope_head_dim": 192, "index_n_heads": 32, "index_head_dim": 128, "index_topk": 2048,
          "rms_norm_eps": 1e-5, "rope_theta": %d, "max_position_embeddings": %d,
          "index_topk_freq": %d, "index_skip_topk_offset": 3})",
      rope_theta, positions, index_topk_freq);
}

// Tools that do not know V3.2 save it as V3, which has no indexer.
bool Recognizes(const Keys& file) {
  return file.Is("model_type", "deepseek_v3") && file.Has("index_topk");
}

void Read(const Keys&, const Keys& keys, v1::ModelConfig& config) {
  ReadIndexer(keys, 1, config);
  ReadLimits(keys, config);
  ReadLatent(keys, 64, config);
  // Transformers pairs GLM's adjacent elements without the key, and so saves files that lack it.
  config.set_index_rotation(
      keys.Bool("indexer_rope_interleave", config.model_type() == "glm_moe_dsa")
          ? v1::ROTATION_FIRST_ADJACENT
          : v1::ROTATION_FIRST_SPLIT);
  keys.Allow("rope_interleave", true);
  if (keys.Has("layer_types") && std::ranges::count(ReadAttention(keys, config.num_hidden_layers()),
                                                    v1::LAYER_TYPE_UNSPECIFIED) > 0) {
    keys.Fail("layer_types", "has linear_attention, which this model_type has not");
  }
  SetLayerTypes(keys, ReadIndexerTypes(keys, config.num_hidden_layers()), v1::LAYER_TYPE_INDEXED,
                config);
}

void AddLayer(LayerBuilder& layer) {
  layer.UseRope("rope", layer.config().rope());
  AddLatent(layer);
  if (layer.type() == v1::LAYER_TYPE_INDEXED) AddIndexer(layer, AddTokenKeys(layer));
  AddLatentReads(layer);
}

const bool kRegistered = RegisterFamily({
    .model_types = {"deepseek_v32", "glm_moe_dsa"},
    .recognizes = Recognizes,
    .presets = {{"deepseek-v3.2", kV32File},
                {"glm-5", GlmFile(1'000'000, 202'752, 1)},
                {"glm-5.1", GlmFile(1'000'000, 202'752, 1)},
                {"glm-5.2", GlmFile(8'000'000, 1'048'576, 4)}},
    .keys = "indexer_rope_interleave rope_interleave",
    .read = Read,
    .kv_formats = {v1::PAGE_FORMAT_KV656, v1::PAGE_FORMAT_BF16, v1::PAGE_FORMAT_FP8},
    .page_tokens = {64},
    .add_layer = AddLayer,
});

}  // namespace

}  // namespace attnprep::service::deepseek_v32
