#include "service/model/config.h"

#include <algorithm>
#include <string>

#include "absl/strings/str_replace.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/service/fixture.h"

namespace attnprep::service {
namespace {

using ::attnprep::test::Must;
using ::testing::ElementsAre;

// The keys that matter of a published V4 file, cut to four layers.
constexpr char kPublishedV4[] = R"({
  "architectures": ["DeepseekV4ForCausalLM"], "model_type": "deepseek_v4",
  "num_hidden_layers": 4, "num_nextn_predict_layers": 1, "compress_ratios": [0, 0, 4, 128, 0],
  "num_attention_heads": 64, "head_dim": 512, "qk_rope_head_dim": 64, "sliding_window": 128,
  "index_n_heads": 64, "index_head_dim": 128, "index_topk": 512, "rms_norm_eps": 1e-06,
  "max_position_embeddings": 1048576, "rope_theta": 10000, "compress_rope_theta": 160000,
  "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536,
                   "beta_fast": 32, "beta_slow": 1}
})";

// The same after Transformers 5.17 has loaded and saved it.
constexpr char kSavedV4[] = R"({
  "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128},
  "compress_rope_theta": 160000.0, "head_dim": 512, "index_head_dim": 128, "index_n_heads": 64,
  "index_topk": 512,
  "layer_types": ["sliding_attention", "sliding_attention", "compressed_sparse_attention",
                  "heavily_compressed_attention"],
  "max_position_embeddings": 1048576, "model_type": "deepseek_v4", "num_attention_heads": 64,
  "num_hidden_layers": 4, "num_nextn_predict_layers": 1, "pad_token_id": null,
  "partial_rotary_factor": 0.125, "qk_rope_head_dim": 64, "rms_norm_eps": 1e-06,
  "rope_parameters": {
    "compress": {"attention_factor": 1.0, "beta_fast": 32, "beta_slow": 1, "factor": 16,
                 "original_max_position_embeddings": 65536, "partial_rotary_factor": 0.125,
                 "rope_theta": 160000.0, "rope_type": "yarn", "type": "yarn"},
    "main": {"partial_rotary_factor": 0.125, "rope_theta": 10000.0, "rope_type": "default"}},
  "rope_theta": 10000.0, "sliding_window": 128
})";

constexpr char kSavedGlm[] = R"({
  "head_dim": 64, "index_head_dim": 128, "index_n_heads": 32, "index_topk": 2048,
  "indexer_types": ["full", "shared", "full"], "kv_lora_rank": 512,
  "max_position_embeddings": 202752, "model_type": "glm_moe_dsa", "num_attention_heads": 64,
  "num_hidden_layers": 3, "qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "rms_norm_eps": 1e-05,
  "rope_parameters": {"rope_theta": 1000000.0, "rope_type": "default"}, "rope_scaling": null
})";

constexpr char kSavedGlmNext[] = R"({
  "model_type": "glm5_next", "vision_config": {"depth": 24},
  "text_config": {
    "index_head_dim": 128, "index_kpool": 4, "index_n_heads": 32, "index_topk": 2048,
    "indexer_types": ["full", "full", "shared"], "kv_lora_rank": 512,
    "layer_types": ["linear_attention", "deepseek_sparse_attention", "deepseek_sparse_attention"],
    "model_type": "glm5_next_text", "num_attention_heads": 64, "num_hidden_layers": 3,
    "qk_nope_head_dim": 256, "qk_rope_head_dim": 0}
})";

int Count(const v1::ModelConfig& config, v1::LayerType type) {
  return std::count(config.layer_types().begin(),
                    config.layer_types().begin() + config.num_hidden_layers(), type);
}

std::string Edited(const char* file, std::string_view from, std::string_view to) {
  return absl::StrReplaceAll(file, {{from, to}});
}

// With more keys at the top.
std::string With(const char* file, std::string_view keys) {
  return absl::StrCat("{", keys, ",", file + 1);
}

TEST(PresetTest, V4HasThePublishedLayers) {
  const v1::ModelConfig flash = Must(PresetConfig("DeepSeek-V4-Flash"));
  EXPECT_EQ(Count(flash, v1::LAYER_TYPE_WINDOW), 2);
  EXPECT_EQ(Count(flash, v1::LAYER_TYPE_RATIO4), 21);
  EXPECT_EQ(Count(flash, v1::LAYER_TYPE_RATIO128), 20);
  EXPECT_EQ(flash.layer_types(43), v1::LAYER_TYPE_WINDOW);
  const v1::ModelConfig pro = Must(PresetConfig("deepseek-v4-pro"));
  EXPECT_EQ(Count(pro, v1::LAYER_TYPE_RATIO4), 30);
  EXPECT_EQ(Count(pro, v1::LAYER_TYPE_RATIO128), 31);
  EXPECT_EQ(pro.index_topk(), 1024);
}

TEST(PresetTest, V32PutsYarnsGainIntoTheSoftmaxScale) {
  const v1::ModelConfig config = Must(PresetConfig("deepseek-v3.2"));
  EXPECT_NEAR(config.softmax_scale(), 0.13523378, 1e-8);
  EXPECT_EQ(config.index_rotation(), v1::ROTATION_FIRST_SPLIT);
  EXPECT_EQ(config.rope().yarn().factor(), 40);
}

TEST(PresetTest, Glm52SharesIndexers) {
  const v1::ModelConfig config = Must(PresetConfig("glm-5.2"));
  for (int i = 0; i < 78; ++i) {
    EXPECT_EQ(config.layer_types(i) == v1::LAYER_TYPE_INDEXED, i < 3 || i % 4 == 2) << i;
  }
  EXPECT_EQ(Count(Must(PresetConfig("glm-5")), v1::LAYER_TYPE_INDEXED), 78);
}

TEST(PresetTest, Glm53FlashHasElevenAttentionLayers) {
  const v1::ModelConfig config = Must(PresetConfig("glm-5.3-flash"));
  EXPECT_EQ(Count(config, v1::LAYER_TYPE_INDEXED), 11);
  EXPECT_EQ(config.layer_types(43), v1::LAYER_TYPE_INDEXED);
  EXPECT_EQ(config.layer_types(45), v1::LAYER_TYPE_INDEXED);  // The draft layer.
  EXPECT_EQ(config.softmax_scale(), 1.0 / 16);
}

TEST(PresetTest, AnUnknownOneGetsTheList) {
  EXPECT_FAILS(PresetConfig("llama"), kInvalidArgument, "glm-5.1");
}

TEST(ConfigTest, ReadsV4AsPublished) {
  const v1::ModelConfig config = Must(ParseModelConfig(kPublishedV4));
  EXPECT_THAT(config.layer_types(),
              ElementsAre(v1::LAYER_TYPE_WINDOW, v1::LAYER_TYPE_WINDOW, v1::LAYER_TYPE_RATIO4,
                          v1::LAYER_TYPE_RATIO128, v1::LAYER_TYPE_WINDOW));
  EXPECT_EQ(config.rope().base(), 10000);
  EXPECT_FALSE(config.rope().has_yarn());
  EXPECT_EQ(config.compress_rope().base(), 160000);
  EXPECT_EQ(config.compress_rope().yarn().original_max_positions(), 65536);
}

TEST(ConfigTest, OtherFormsOfAFileGiveTheSame) {
  const std::string expected = Must(ParseModelConfig(kPublishedV4)).DebugString();
  for (const std::string& file :
       {std::string(kSavedV4), std::string("\xEF\xBB\xBF") + kPublishedV4,
        Edited(kPublishedV4, "\n", " // a note\r\n"), Edited(kPublishedV4, ": 64,", ": 64.0,")}) {
    EXPECT_EQ(Must(ParseModelConfig(file)).DebugString(), expected) << file;
  }
}

TEST(ConfigTest, ReadsGlmAsTransformersSavesIt) {
  for (const std::string& file :
       {std::string(kSavedGlm), Edited(kSavedGlm, R"("indexer_types": ["full", "shared", "full"])",
                                       R"("index_topk_pattern": "FSF")")}) {
    const v1::ModelConfig config = Must(ParseModelConfig(file));
    EXPECT_THAT(
        config.layer_types(),
        ElementsAre(v1::LAYER_TYPE_INDEXED, v1::LAYER_TYPE_SHARED_INDEX, v1::LAYER_TYPE_INDEXED));
    EXPECT_EQ(config.index_rotation(), v1::ROTATION_FIRST_ADJACENT);
    EXPECT_EQ(config.rope().base(), 1e6);
  }
  const v1::ModelConfig next = Must(ParseModelConfig(kSavedGlmNext));
  EXPECT_THAT(next.layer_types(), ElementsAre(v1::LAYER_TYPE_UNSPECIFIED, v1::LAYER_TYPE_INDEXED,
                                              v1::LAYER_TYPE_SHARED_INDEX));
  EXPECT_EQ(next.index_ratio(), 4);
}

TEST(ConfigTest, KeysThatAttentionIgnoresMayHoldAnything) {
  std::string experts;
  for (int i = 0; i < 100'000; ++i) {
    absl::StrAppend(&experts, "\"experts.", i, R"(": {"type": "NVFP4", "factor": [1, {}]}, )");
  }
  const std::string expected = Must(ParseModelConfig(kSavedGlm)).DebugString();
  for (const std::string& keys :
       {R"("quantization_config": {"layers": {)" + experts + R"("last": 0}})",
        std::string(R"("limits": [-Infinity, Infinity, NaN], "note": "NaN")"),
        std::string(R"("per_layer_config": {"1": {"intermediate_size": 8}})")}) {
    EXPECT_EQ(Must(ParseModelConfig(With(kSavedGlm, keys))).DebugString(), expected);
  }
}

TEST(ConfigTest, ReadsEachNameOfSparseAttention) {
  const std::string file = Edited(kSavedGlmNext, "deepseek_sparse_attention", "indexed_attention");
  EXPECT_EQ(Must(ParseModelConfig(file)).DebugString(),
            Must(ParseModelConfig(kSavedGlmNext)).DebugString());
}

TEST(ConfigTest, AV3WithAnIndexerIsAV32) {
  const std::string file = Edited(kSavedGlm, "glm_moe_dsa", "deepseek_v3");
  EXPECT_EQ(Must(ParseModelConfig(file)).index_rotation(), v1::ROTATION_FIRST_SPLIT);
  const v1::ModelConfig dense = Must(ParseModelConfig(Edited(file.c_str(), "index_topk", "other")));
  EXPECT_EQ(Count(dense, v1::LAYER_TYPE_DENSE), 3);
}

TEST(ConfigTest, NamesWhatIsWrong) {
  const std::pair<std::string, const char*> cases[] = {
      {Edited(kPublishedV4, "deepseek_v4", "llama"), R"("model_type" is "llama")"},
      {Edited(kPublishedV4, R"("index_topk": 512,)", ""), R"("index_topk" is missing)"},
      {Edited(kPublishedV4, "4, 128, 0]", "2, 128, 0]"), R"("compress_ratios[2]" is 2)"},
      {Edited(kPublishedV4, "4, 128, 0]", "4]"), "has 3 entries, but the model has 4 layers"},
      {Edited(kPublishedV4, R"("head_dim": 512)", R"("head_dim": "512")"),
       R"("head_dim" is "512")"},
      {Edited(kPublishedV4, "yarn", "llama3"), R"("rope_scaling.type" is "llama3")"},
      {Edited(kSavedV4, R"("attention_factor": 1.0)", R"("attention_factor": NaN)"),
       R"("rope_parameters.compress.attention_factor" is not finite)"},
      {With(kSavedGlm, R"("is_causal": false)"), R"("is_causal" is false)"},
      {With(kSavedGlm, R"("partial_rotary_factor": 0.5)"), R"("partial_rotary_factor" is 0.5)"},
      {With(kSavedGlm, R"("layer_types": ["full_attention", "sliding_attention", 0])"),
       R"("layer_types[1]" is "sliding_attention")"},
      {With(kSavedGlm, R"("per_layer_config": {"1": {"index_topk": 8}})"),
       R"("per_layer_config.1.index_topk" is set for one layer)"},
      {With(kSavedV4, R"("kv_source_layer_ids": [2])"), "kv_source_layer_ids"},
      {Edited(kSavedGlmNext, R"("index_kpool": 4)", R"("index_kpool": 16)"),
       R"("text_config.index_kpool" is 16, but attnprep needs 4)"},
      {Edited(kSavedGlm, "glm_moe_dsa", "kimi_k2"), R"("index_topk" is 2048)"},
      {R"({"model_type": "kimi_k3", "text_config": {"dsa_config": {"index_topk": 2048}}})",
       "Kimi K3.1's indexer"},
      {std::string(kPublishedV4).substr(0, 100), "not JSON"},
      {std::string("\xFF\xFE{\0", 4), "UTF-8"},
      {std::string(100000, '[') + std::string(100000, ']'), "has over 20000 values"},
      {"[]", "holds an array"},
  };
  for (const auto& [file, message] : cases) {
    EXPECT_FAILS(ParseModelConfig(file), kInvalidArgument, message);
  }
}

}  // namespace
}  // namespace attnprep::service
