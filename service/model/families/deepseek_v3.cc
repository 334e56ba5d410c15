// DeepSeek-V3 and R1, and Kimi K2 to K2.6: latent attention over every earlier token.
#include "service/model/config_parts.h"
#include "service/model/family.h"
#include "service/model/parts/parts.h"

namespace attnprep::service::deepseek_v3 {
namespace {

constexpr char kV3File[] =
    R"({"model_type": "deepseek_v3", "num_hidden_layers": 61, "num_nextn_predict_layers": 1,
    "num_attention_heads": 128, "kv_lora_rank": 512, "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128, "rms_norm_eps": 1e-6, "max_position_embeddings": 163840,
    "rope_theta": 10000,
    "rope_scaling": {"type": "yarn", "factor": 40, "mscale": 1, "mscale_all_dim": 1,
                     "original_max_position_embeddings": 4096}})";

constexpr char kK2File[] =
    R"({"model_type": "kimi_k2", "num_hidden_layers": 61, "num_attention_heads": 64,
    "kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "rms_norm_eps": 1e-6,
    "max_position_embeddings": 131072, "rope_theta": 50000,
    "rope_scaling": {"type": "yarn", "factor": 32, "beta_fast": 1, "mscale": 1,
                     "mscale_all_dim": 1, "original_max_position_embeddings": 4096}})";

// K2.5 sees images too, but causally.
void Read(const Keys&, const Keys& keys, v1::ModelConfig& config) {
  ReadLimits(keys, config);
  ReadLatent(keys, 64, config);
  config.set_qk_nope_head_dim(keys.Integer("qk_nope_head_dim", 8, 512));
  if (config.qk_nope_head_dim() % 8 != 0) keys.Fail("qk_nope_head_dim", "is not a multiple of 8");
  keys.Allow("rope_interleave", true);
  keys.Allow("mla_use_nope", false);
  keys.Allow("index_topk", nullptr);
  SetLayerTypes(keys, {}, v1::LAYER_TYPE_DENSE, config);
}

void AddLayer(LayerBuilder& layer) {
  layer.UseRope("rope", layer.config().rope());
  AddLatent(layer);
  AddLatentReads(layer);
  AddFullKeys(layer);
}

const bool kRegistered = RegisterFamily({
    .model_types = {"deepseek_v3", "kimi_k2", "kimi_k25"},
    .presets = {{"deepseek-v3", kV3File}, {"kimi-k2", kK2File}},
    .keys = "mla_use_nope rope_interleave",
    .read = Read,
    .kv_formats = {v1::PAGE_FORMAT_BF16, v1::PAGE_FORMAT_FP8},
    .page_tokens = {64},
    .add_layer = AddLayer,
});

}  // namespace

}  // namespace attnprep::service::deepseek_v3
