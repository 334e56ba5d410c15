// GLM-5.3-Flash: latent attention without a rotary part, and index keys that pool four tokens.
#include <utility>

#include "service/model/config_parts.h"
#include "service/model/family.h"
#include "service/model/parts/parts.h"

namespace attnprep::service::glm5_next {
namespace {

constexpr char kFlashFile[] =
    R"({"model_type": "glm5_next", "num_hidden_layers": 45, "num_nextn_predict_layers": 1,
    "num_attention_heads": 64, "kv_lora_rank": 512, "qk_rope_head_dim": 0,
    "qk_nope_head_dim": 256, "index_n_heads": 32, "index_head_dim": 128,
    "index_topk": 2048, "index_kpool": 4})";

// It sees images too, but causally.
void Read(const Keys&, const Keys& keys, v1::ModelConfig& config) {
  ReadIndexer(keys, 4, config);
  ReadLimits(keys, config, 1e-5, 1 << 20);  // Its files may leave these to Transformers' defaults.
  ReadLatent(keys, 0, config);
  keys.Expect("index_kpool", 4);
  if (config.index_topk() % 4 != 0) keys.Fail("index_topk", "is not a multiple of index_kpool");
  keys.Allow("index_kpool_always_select_tail", true);
  const uint32_t layers = config.num_hidden_layers();
  LayerTypes attention(layers);
  for (uint32_t i = 3; i < layers; i += 4) attention[i] = v1::LAYER_TYPE_INDEXED;
  if (keys.Has("layer_types")) attention = ReadAttention(keys, layers);
  LayerTypes types = ReadIndexerTypes(keys, layers);
  for (uint32_t i = 0; i < layers; ++i) {
    if (attention[i] == v1::LAYER_TYPE_UNSPECIFIED) types[i] = v1::LAYER_TYPE_UNSPECIFIED;
  }
  SetLayerTypes(keys, std::move(types), v1::LAYER_TYPE_INDEXED, config);
}

void AddLayer(LayerBuilder& layer) {
  AddLatent(layer);
  if (layer.type() == v1::LAYER_TYPE_INDEXED) AddIndexer(layer, AddPooledKeys(layer));
  AddLatentReads(layer);
}

const bool kRegistered = RegisterFamily({
    .model_types = {"glm5_next"},
    .recognizes = [](const Keys& file) { return file.Is("model_type", "glm5_next_text"); },
    .presets = {{"glm-5.3-flash", kFlashFile}},
    .keys = "index_kpool index_kpool_always_select_tail",
    .read = Read,
    .kv_formats = {v1::PAGE_FORMAT_KV656, v1::PAGE_FORMAT_BF16, v1::PAGE_FORMAT_FP8},
    .hadamard = true,
    .page_tokens = {256},
    .add_layer = AddLayer,
});

}  // namespace

}  // namespace attnprep::service::glm5_next
