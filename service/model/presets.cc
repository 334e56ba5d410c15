#include <array>
#include <string>
#include <string_view>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "service/model/config.h"

namespace attnprep::service {
namespace {

// The first two layers have `first_ratio`, the others alternate, and the last entry is that of the
// multi-token-prediction layer.
std::string DeepSeekV4(int layers, int first_ratio, int heads, int top_k) {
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

std::string DeepSeekV32() {
  return R"({"model_type": "deepseek_v32", "num_hidden_layers": 61, "num_nextn_predict_layers": 1,
             "num_attention_heads": 128, "kv_lora_rank": 512, "qk_rope_head_dim": 64,
             "qk_nope_head_dim": 128, "index_n_heads": 64, "index_head_dim": 128,
             "index_topk": 2048, "rms_norm_eps": 1e-6, "max_position_embeddings": 163840,
             "rope_theta": 10000,
             "rope_scaling": {"type": "yarn", "factor": 40, "mscale": 1, "mscale_all_dim": 1,
                              "original_max_position_embeddings": 4096}})";
}

std::string Glm5(int rope_theta, int positions, int index_topk_freq) {
  return absl::StrFormat(
      R"({"model_type": "glm_moe_dsa", "num_hidden_layers": 78, "num_nextn_predict_layers": 1,
          "num_attention_heads": 64, "kv_lora_rank": 512, "qk_rope_head_dim": 64,
          "qk_nope_head_dim": 192, "index_n_heads": 32, "index_head_dim": 128, "index_topk": 2048,
          "rms_norm_eps": 1e-5, "rope_theta": %d, "max_position_embeddings": %d,
          "index_topk_freq": %d, "index_skip_topk_offset": 3})",
      rope_theta, positions, index_topk_freq);
}

std::string Glm53Flash() {
  return R"({"model_type": "glm5_next", "num_hidden_layers": 45, "num_nextn_predict_layers": 1,
             "num_attention_heads": 64, "kv_lora_rank": 512, "qk_rope_head_dim": 0,
             "qk_nope_head_dim": 256, "index_n_heads": 32, "index_head_dim": 128,
             "index_topk": 2048, "index_kpool": 4})";
}

struct Preset {
  std::string_view name;
  std::string (*json)();
};

constexpr std::array<Preset, 7> kPresets = {{
    {"deepseek-v4-flash", [] { return DeepSeekV4(43, 0, 64, 512); }},
    {"deepseek-v4-pro", [] { return DeepSeekV4(61, 128, 128, 1024); }},
    {"deepseek-v3.2", DeepSeekV32},
    {"glm-5", [] { return Glm5(1'000'000, 202'752, 1); }},
    {"glm-5.1", [] { return Glm5(1'000'000, 202'752, 1); }},
    {"glm-5.2", [] { return Glm5(8'000'000, 1'048'576, 4); }},
    {"glm-5.3-flash", Glm53Flash},
}};

}  // namespace

absl::StatusOr<v1::ModelConfig> PresetConfig(std::string_view name) {
  for (const Preset& preset : kPresets) {
    if (absl::EqualsIgnoreCase(name, preset.name)) return ParseModelConfig(preset.json());
  }
  const auto name_of = [](std::string* out, const Preset& preset) { out->append(preset.name); };
  return absl::InvalidArgumentError(absl::StrCat("\"", absl::CHexEscape(name.substr(0, 64)),
                                                 "\" is not one of ",
                                                 absl::StrJoin(kPresets, ", ", name_of)));
}

}  // namespace attnprep::service
