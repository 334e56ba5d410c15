#include "service/model/config_parts.h"

#include <algorithm>
#include <cmath>
#include <string>

namespace attnprep::service {
namespace {

constexpr uint32_t kMaxDraftLayers = 8;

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

}  // namespace

void ReadLimits(const Keys& keys, v1::ModelConfig& config, std::optional<double> eps,
                std::optional<uint32_t> positions) {
  config.set_rms_norm_eps(static_cast<float>(keys.Positive("rms_norm_eps", eps)));
  config.set_max_position_embeddings(
      keys.Integer("max_position_embeddings", 1, kMaxPositions, positions));
}

void SetLayerTypes(const Keys& keys, LayerTypes types, v1::LayerType extra,
                   v1::ModelConfig& config) {
  // DSpark's files say 1 in num_nextn_predict_layers.
  const uint32_t drafts = config.dspark()
                              ? keys.Integer("n_mtp_layers", 0, kMaxDraftLayers, 3)
                              : keys.Integer("num_nextn_predict_layers", 0, kMaxDraftLayers, 0);
  types.resize(config.num_hidden_layers() + drafts, extra);
  for (const v1::LayerType type : types) config.add_layer_types(type);
}

LayerTypes ReadAttention(const Keys& keys, uint32_t layers) {
  return keys.List("layer_types", layers,
                   {{"indexed_attention", v1::LAYER_TYPE_INDEXED},
                    {"deepseek_sparse_attention", v1::LAYER_TYPE_INDEXED},
                    {"full_attention", v1::LAYER_TYPE_INDEXED},
                    {"linear_attention", v1::LAYER_TYPE_UNSPECIFIED}});
}

void ReadIndexer(const Keys& keys, uint32_t ratio, v1::ModelConfig& config) {
  config.set_index_n_heads(keys.Integer("index_n_heads", 1, kMaxHeads));
  keys.Expect("index_head_dim", 128);
  config.set_index_topk(keys.Integer("index_topk", 1, 1 << 16));
  config.set_index_ratio(ratio);
}

LayerTypes ReadIndexerTypes(const Keys& keys, uint32_t layers) {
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

void ReadLatent(const Keys& keys, uint32_t rope_width, v1::ModelConfig& config) {
  keys.Expect("kv_lora_rank", 512);
  keys.Expect("qk_rope_head_dim", rope_width);
  config.set_qk_rope_head_dim(rope_width);
  config.set_softmax_scale(1 / std::sqrt(keys.Integer("qk_nope_head_dim", 1, 4096) + rope_width));
  if (rope_width == 0) return;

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

void ReadWindow(const Keys& keys, v1::ModelConfig& config) {
  keys.Expect("head_dim", 512);
  keys.Allow("partial_rotary_factor", 0.125);
  config.set_qk_rope_head_dim(keys.Integer("qk_rope_head_dim", 64, 64, 64));
  config.set_sliding_window(keys.Integer("sliding_window", 1, 4096));
  config.set_index_rotation(v1::ROTATION_LAST_ADJACENT);
  config.set_softmax_scale(1 / std::sqrt(512.0));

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

Keys RopeKeys(const Keys& keys) {
  return keys.Object(keys.Truthy("rope_scaling") ? "rope_scaling" : "rope_parameters");
}

// A rope_scaling that was added to a file leaves the base where it was.
double RopeBase(const Keys& rope, const Keys& keys, const char* key) {
  if (rope.Has("rope_theta")) return rope.Positive("rope_theta");
  const Keys parameters = keys.Object("rope_parameters");
  return !keys.Has(key) && parameters.Has(key) ? parameters.Positive(key) : keys.Positive(key);
}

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

}  // namespace attnprep::service
