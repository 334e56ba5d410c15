#include "service/model/config.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "service/model/config_keys.h"

namespace attnprep::service {
namespace {

using LayerTypes = std::vector<v1::LayerType>;

constexpr uint32_t kMaxHeads = 1024;
constexpr uint32_t kMaxDraftLayers = 8;

// Published files keep YaRN in rope_scaling, and Transformers moves it to rope_parameters.
Keys RopeKeys(const Keys& keys) {
  return keys.Object(keys.Truthy("rope_scaling") ? "rope_scaling" : "rope_parameters");
}

// A rope_scaling that was added to a file leaves the base where it was.
double RopeBase(const Keys& rope, const Keys& keys, const char* key) {
  if (rope.Has("rope_theta")) return rope.Positive("rope_theta");
  const Keys parameters = keys.Object("rope_parameters");
  return !keys.Has(key) && parameters.Has(key) ? parameters.Positive(key) : keys.Positive(key);
}

// Transformers takes a 0 in these keys for a missing one.
double PositiveOr(const Keys& rope, const char* key, double fallback) {
  return rope.Truthy(key) ? rope.Positive(key) : fallback;
}

// YaRN's correction of the attention temperature.
double YarnGain(double factor, double mscale) {
  return factor > 1 ? 1 + 0.1 * mscale * std::log(factor) : 1;
}

// An amplitude of 1 stays unset, as it is in stored configs.
void SetAmplitude(double amplitude, v1::RopeSpec& spec) {
  if (amplitude != 1) spec.set_amplitude(amplitude);
}

// `rope` is an object within `keys`.
v1::RopeSpec ReadRope(const Keys& rope, const Keys& keys, double base, uint32_t positions) {
  v1::RopeSpec spec;
  spec.set_base(base);
  const char* type_key = rope.Has("rope_type") ? "rope_type" : "type";
  if (!rope.Has(type_key)) return spec;
  const std::string type = rope.OneOf(type_key, {"default", "linear", "yarn", "deepseek_yarn"});
  if (type == "linear") spec.set_linear_factor(rope.Positive("factor"));
  if (!type.ends_with("yarn")) return spec;

  v1::Yarn& yarn = *spec.mutable_yarn();
  const char* original = "original_max_position_embeddings";
  yarn.set_original_max_positions(
      (keys.Has(original) ? keys : rope).Integer(original, 1, kMaxPositions, positions));
  yarn.set_factor(
      rope.Positive("factor", static_cast<double>(positions) / yarn.original_max_positions()));
  yarn.set_beta_fast(PositiveOr(rope, "beta_fast", 32));
  yarn.set_beta_slow(PositiveOr(rope, "beta_slow", 1));
  yarn.set_exact_ramp(!rope.Bool("truncate", true));
  SetAmplitude(rope.Positive("attention_factor", 1), spec);
  return spec;
}

// Sets the types, with `extra` for the multi-token-prediction layers that `types` leaves out.
void SetLayerTypes(const Keys& keys, LayerTypes types, v1::LayerType extra,
                   v1::ModelConfig& config) {
  // DSpark's files say 1 in num_nextn_predict_layers.
  const uint32_t drafts = config.dspark()
                              ? keys.Integer("n_mtp_layers", 0, kMaxDraftLayers, 3)
                              : keys.Integer("num_nextn_predict_layers", 0, kMaxDraftLayers, 0);
  types.resize(config.num_hidden_layers() + drafts, extra);
  for (const v1::LayerType type : types) config.add_layer_types(type);
}

void ReadV4(const Keys& keys, v1::ModelConfig& config) {
  keys.Expect("head_dim", 512);
  keys.Allow("partial_rotary_factor", 0.125);
  config.set_qk_rope_head_dim(keys.Integer("qk_rope_head_dim", 64, 64, 64));
  config.set_sliding_window(keys.Integer("sliding_window", 1, 4096));
  config.set_index_ratio(4);
  config.set_index_rotation(v1::ROTATION_LAST_ADJACENT);
  config.set_softmax_scale(1 / std::sqrt(512.0));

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

  const Keys rope = RopeKeys(keys);
  const uint32_t positions = config.max_position_embeddings();
  if (rope.Has("main") && rope.Has("compress")) {
    const auto read = [&](const char* part, const char* base) {
      const Keys own = rope.Object(part);
      own.Allow("partial_rotary_factor", 0.125);
      return ReadRope(own, keys, RopeBase(own, keys, base), positions);
    };
    *config.mutable_rope() = read("main", "rope_theta");
    *config.mutable_compress_rope() = read("compress", "compress_rope_theta");
  } else {
    config.mutable_rope()->set_base(RopeBase(rope, keys, "rope_theta"));
    *config.mutable_compress_rope() =
        ReadRope(rope, keys, keys.Positive("compress_rope_theta"), positions);
  }
}

// Which layers have an indexer of their own. Transformers takes the same keys in the same order.
LayerTypes ReadIndexers(const Keys& keys, uint32_t layers) {
  for (const char* key : {"indexer_types", "index_topk_pattern"}) {
    if (!keys.Has(key)) continue;
    return keys.List(key, layers,
                     {{"full", v1::LAYER_TYPE_INDEXED},
                      {"shared", v1::LAYER_TYPE_SHARED_INDEX},
                      {"F", v1::LAYER_TYPE_INDEXED},
                      {"S", v1::LAYER_TYPE_SHARED_INDEX}});
  }
  const uint32_t every = std::max(keys.Integer("index_topk_freq", 0, kMaxLayers, 1), 1U);
  const uint32_t offset = keys.Integer("index_skip_topk_offset", 0, kMaxLayers, 2);
  LayerTypes types;
  for (uint32_t i = 0; i < layers; ++i) {
    const bool full = i < offset || (i + 1 - offset) % every == 0;
    types.push_back(full ? v1::LAYER_TYPE_INDEXED : v1::LAYER_TYPE_SHARED_INDEX);
  }
  return types;
}

// Whether each layer has sparse attention, under the names that Transformers has had for it.
LayerTypes ReadAttention(const Keys& keys, uint32_t layers) {
  return keys.List("layer_types", layers,
                   {{"indexed_attention", v1::LAYER_TYPE_INDEXED},
                    {"deepseek_sparse_attention", v1::LAYER_TYPE_INDEXED},
                    {"full_attention", v1::LAYER_TYPE_INDEXED},
                    {"linear_attention", v1::LAYER_TYPE_UNSPECIFIED}});
}

void ReadLatent(const Keys& keys, uint32_t rope_width, v1::ModelConfig& config) {
  keys.Expect("kv_lora_rank", 512);
  keys.Expect("qk_rope_head_dim", rope_width);
  config.set_qk_rope_head_dim(rope_width);
  config.set_softmax_scale(1 / std::sqrt(keys.Integer("qk_nope_head_dim", 1, 4096) + rope_width));
}

void ReadV32OrGlm5(const Keys& keys, v1::ModelConfig& config) {
  ReadLatent(keys, 64, config);
  config.set_index_ratio(1);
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
  SetLayerTypes(keys, ReadIndexers(keys, config.num_hidden_layers()), v1::LAYER_TYPE_INDEXED,
                config);

  const Keys rope = RopeKeys(keys);
  for (const Keys& object : {keys, rope}) object.Allow("partial_rotary_factor", 1);
  v1::RopeSpec& spec = *config.mutable_rope();
  spec = ReadRope(rope, keys, RopeBase(rope, keys, "rope_theta"), config.max_position_embeddings());

  // The gain goes into the table, where it reaches only the rotary part, or with mscale_all_dim
  // into the softmax.
  const double factor = spec.has_yarn() ? spec.yarn().factor() : spec.linear_factor();
  const double mscale = PositiveOr(rope, "mscale", 0);
  const double all_dim = PositiveOr(rope, "mscale_all_dim", 0);
  const double gain = YarnGain(factor, all_dim);
  if (spec.has_yarn() && !rope.Has("attention_factor")) {
    SetAmplitude(mscale > 0 && all_dim > 0 ? YarnGain(factor, mscale) / gain : YarnGain(factor, 1),
                 spec);
  }
  config.set_softmax_scale(config.softmax_scale() * gain * gain);
}

void ReadGlm5Next(const Keys& keys, v1::ModelConfig& config) {
  ReadLatent(keys, 0, config);
  keys.Expect("index_kpool", 4);
  config.set_index_ratio(4);
  if (config.index_topk() % 4 != 0) keys.Fail("index_topk", "is not a multiple of index_kpool");
  keys.Allow("index_kpool_always_select_tail", true);
  const uint32_t layers = config.num_hidden_layers();
  LayerTypes attention(layers);
  for (uint32_t i = 3; i < layers; i += 4) attention[i] = v1::LAYER_TYPE_INDEXED;
  if (keys.Has("layer_types")) attention = ReadAttention(keys, layers);
  LayerTypes types = ReadIndexers(keys, layers);
  for (uint32_t i = 0; i < layers; ++i) {
    if (attention[i] == v1::LAYER_TYPE_UNSPECIFIED) types[i] = v1::LAYER_TYPE_UNSPECIFIED;
  }
  SetLayerTypes(keys, std::move(types), v1::LAYER_TYPE_INDEXED, config);
}

std::string ReadModelType(const Keys& keys) {
  // Tools that do not know V3.2 save it as V3, which has no indexer.
  if (keys.Is("model_type", "deepseek_v3") && keys.Has("index_topk")) return "deepseek_v32";
  return keys.OneOf("model_type",
                    {kDeepSeekV4, "deepseek_v32", "glm_moe_dsa", "glm5_next", "glm5_next_text"});
}

}  // namespace

absl::StatusOr<v1::ModelConfig> ParseModelConfig(std::string_view json) {
  ABSL_ASSIGN_OR_RETURN(const nlohmann::json root, ParseConfigFile(json));
  absl::Status status;
  const Keys outer(root, "", status);
  const std::string type = ReadModelType(outer);
  const bool next = type.starts_with("glm5_next");
  const Keys keys = outer.Truthy("text_config") ? outer.Object("text_config") : outer;

  v1::ModelConfig config;
  config.set_model_type(next ? "glm5_next" : type);
  for (const Keys& object : {outer, keys}) {
    // GLM-5.3-Flash sees images too, but causally.
    if (type == kDeepSeekV4 && (object.Truthy("vision_n_layers") || object.Has("vision_config"))) {
      config.set_vision(true);
    }
    if (object.Truthy("dspark_block_size") || object.Truthy("dspark_target_layer_ids")) {
      config.set_dspark(true);
    }
    object.Allow("is_causal", true);
    object.AllowNoOverrides("per_layer_config");
    for (const char* key : {"kv_source_layer_ids", "index_source_layer_ids", "llama_4_scaling"}) {
      object.Allow(key, nullptr);
    }
  }
  config.set_num_hidden_layers(keys.Integer("num_hidden_layers", 1, kMaxLayers));
  config.set_num_attention_heads(keys.Integer("num_attention_heads", 1, kMaxHeads));
  config.set_index_n_heads(keys.Integer("index_n_heads", 1, kMaxHeads));
  keys.Expect("index_head_dim", 128);
  config.set_index_topk(keys.Integer("index_topk", 1, 1 << 16));
  // GLM-5.3-Flash may leave these two to Transformers' defaults.
  config.set_rms_norm_eps(
      static_cast<float>(keys.Positive("rms_norm_eps", next ? std::optional(1e-5) : std::nullopt)));
  config.set_max_position_embeddings(keys.Integer("max_position_embeddings", 1, kMaxPositions,
                                                  next ? std::optional(1U << 20) : std::nullopt));
  if (type == kDeepSeekV4) {
    ReadV4(keys, config);
  } else if (next) {
    ReadGlm5Next(keys, config);
  } else {
    ReadV32OrGlm5(keys, config);
  }
  if (!status.ok()) return status;
  return config;
}

v1::ModelConfig StoredPart(v1::ModelConfig config) {
  config.mutable_layer_types()->Truncate(
      std::min<int64_t>(config.num_hidden_layers(), config.layer_types_size()));
  config.clear_max_position_embeddings();
  config.clear_vision();
  config.clear_dspark();
  return config;
}

}  // namespace attnprep::service
