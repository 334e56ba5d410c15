// DeepSeek-V4: a sliding window in every layer, and in most layers compressed rows beside it.
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "service/model/config_parts.h"
#include "service/model/family.h"
#include "service/model/parts/parts.h"

namespace attnprep::service::deepseek_v4 {
namespace {

// The first two layers have `first_ratio`, the others alternate, and the last entry is that of the
// multi-token-prediction layer.
std::string PresetFile(int layers, int first_ratio, int heads, int top_k) {
  std::string ratios;
  for (int i = 0; i < layers; ++i) {
    absl::StrAppend(&ratios, i < 2 ? first_ratio : (i % 2 == 0 ? 4 : 128), ", ");
  }
  return absl::StrFormat(
      R"({"model_type": "deepseek_v4", "num_hidden_layers": %d, "num_nextn_predict_layers": 1,
          "compress_ratios": [%s0], "num_attention_heads": %d, "head_dim": 512,
          "qk_rope_head_dim": 64, "index_n_heads": 64, "index_head_dim": 128, "index_topk": %d,
          "sliding_window": 128, "rms_norm_eps": 1e-6, "max_position_embeddings": 1048576,
          "rope_theta": 10000, "compress_rope_theta": 160000,
          "rope_scaling": {"type": "yarn", "factor": 16,
                           "original_max_position_embeddings": 65536}})",
      layers, ratios, heads, top_k);
}

void Read(const Keys& file, const Keys& keys, v1::ModelConfig& config) {
  for (const Keys& object : {file, keys}) {
    if (object.Truthy("vision_n_layers") || object.Has("vision_config")) config.set_vision(true);
  }
  ReadIndexer(keys, 4, config);
  ReadLimits(keys, config);
  ReadWindow(keys, config);

  const Keys rates = keys.Object("compress_rates");
  rates.Integer("compressed_sparse_attention", 4, 4, 4);
  rates.Integer("heavily_compressed_attention", 128, 128, 128);
  keys.Integer("compress_rate_csa", 4, 4, 4);
  keys.Integer("compress_rate_hca", 128, 128, 128);
  const uint32_t layers = config.num_hidden_layers();
  SetLayerTypes(keys,
                keys.Has("layer_types")
                    ? keys.List("layer_types", layers,
                                {{"sliding_attention", v1::LAYER_TYPE_WINDOW},
                                 {"compressed_sparse_attention", v1::LAYER_TYPE_RATIO4},
                                 {"heavily_compressed_attention", v1::LAYER_TYPE_RATIO128}})
                    : keys.List("compress_ratios", layers,
                                {{0, v1::LAYER_TYPE_WINDOW},
                                 {1, v1::LAYER_TYPE_WINDOW},
                                 {4, v1::LAYER_TYPE_RATIO4},
                                 {128, v1::LAYER_TYPE_RATIO128}}),
                v1::LAYER_TYPE_WINDOW, config);
}

void AddLayer(LayerBuilder& layer) {
  if (layer.type() == v1::LAYER_TYPE_WINDOW) {
    layer.UseRope("rope", layer.config().rope());
    AddWindow(layer);
  } else {
    layer.UseRope("compress_rope", layer.config().compress_rope());
    AddWindow(layer);
    AddCompressedKv(layer, layer.type() == v1::LAYER_TYPE_RATIO4 ? 4 : 128);
  }
  if (layer.type() == v1::LAYER_TYPE_RATIO4) AddIndexer(layer, AddCompressedKeys(layer));
  AddWindowReads(layer);
  const bool drafts = layer.layer().index() >= layer.config().num_hidden_layers();
  if (drafts && layer.config().block_window()) AddDraftBlocks(layer);
}

const bool kRegistered = RegisterFamily({
    .model_types = {"deepseek_v4"},
    .presets = {{"deepseek-v4-flash", PresetFile(43, 0, 64, 512)},
                {"deepseek-v4-pro", PresetFile(61, 128, 128, 1024)}},
    .keys =
        "compress_rate_csa compress_rate_hca compress_rates compress_ratios "
        "compressed_sparse_attention heavily_compressed_attention vision_config vision_n_layers",
    .read = Read,
    .kv_formats = {v1::PAGE_FORMAT_KV584, v1::PAGE_FORMAT_BF16, v1::PAGE_FORMAT_FP8},
    .page_tokens = {256},
    .add_layer = AddLayer,
});

}  // namespace

}  // namespace attnprep::service::deepseek_v4
