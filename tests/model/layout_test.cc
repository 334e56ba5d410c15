#include <string>

#include "client/cpp/layers.h"
#include "gmock/gmock.h"
#include "google/protobuf/text_format.h"
#include "gtest/gtest.h"
#include "service/cache/slab_layout.h"
#include "service/model/budget.h"
#include "service/model/config_parts.h"
#include "service/model/family.h"
#include "service/model/model.h"
#include "service/model/parts/parts.h"
#include "service/options.h"
#include "tests/service/fixture.h"

namespace attnprep::service {
namespace {

using ::attnprep::test::Must;
using ::testing::ElementsAre;

absl::StatusOr<ModelLayout> LayOut(const std::string& text) {
  v1::ModelSpec spec;
  CHECK(google::protobuf::TextFormat::ParseFromString(text, &spec));
  return LayOutModel(spec);
}

const v1::View& ViewOf(const ModelLayout& layout, std::string_view name) {
  const auto it = std::ranges::find(layout.cache.views(), name, &v1::View::name);
  CHECK(it != layout.cache.views().end()) << name;
  return *it;
}

std::vector<std::string> Kinds(const v1::OpTemplate& list) {
  std::vector<std::string> kinds;
  for (const v1::Operation& op : list.ops()) {
    kinds.emplace_back(op.GetDescriptor()->FindFieldByNumber(op.kind_case())->name());
  }
  return kinds;
}

TEST(LayoutTest, PagesHaveTheStridesThatReadersNeed) {
  const ModelLayout v4 = Must(LayOut("preset: 'deepseek-v4-flash'"));
  EXPECT_EQ(ViewOf(v4, "layers.0.window").page_stride(), 37440);
  EXPECT_EQ(ViewOf(v4, "layers.2.compressed").page_stride(), 37440);
  EXPECT_EQ(ViewOf(v4, "layers.2.index").page_stride(), 8448);
  EXPECT_EQ(ViewOf(v4, "layers.3.compressed").page_stride(), 1728);
  EXPECT_EQ(ViewOf(v4, "layers.3.state").page_stride(), 6144);
  const ModelLayout v32 = Must(LayOut("preset: 'deepseek-v3.2' kv_format: PAGE_FORMAT_BF16"));
  EXPECT_EQ(ViewOf(v32, "layers.60.kv").page_stride(), 64 * 1152);
  const ModelLayout next = Must(LayOut("preset: 'glm-5.3-flash' kv_format: PAGE_FORMAT_FP8"));
  EXPECT_EQ(ViewOf(next, "layers.3.kv").page_stride(), 256 * 512);
  EXPECT_TRUE(ViewOf(next, "layers.3.index").hadamard());
}

TEST(LayoutTest, PagesCostAtMostThreePercentOverTheirRows) {
  // The bytes of a block's rows, over all layers.
  const std::pair<std::string, double> cases[] = {
      {"deepseek-v4-flash", 21 * 64 * (584 + 132) + 20 * 2 * 584},
      {"deepseek-v4-pro", 30 * 64 * (584 + 132) + 31 * 2 * 584},
      {"deepseek-v3.2", 61 * 64 * (656 + 132)},
      {"glm-5.3-flash", 11 * (256 * 656 + 64 * 132)},
  };
  for (const auto& [preset, rows] : cases) {
    const uint64_t bytes = Must(LayOut("preset: '" + preset + "'")).model.pools(0).page_bytes();
    EXPECT_GE(bytes, rows) << preset;
    EXPECT_LE(bytes, 1.03 * rows) << preset;
  }
}

TEST(LayoutTest, TheSlabFillsItsBudgetAndNoMore) {
  for (const std::string preset : {"deepseek-v4-pro", "glm-5.2", "glm-5.3-flash"}) {
    for (const uint64_t budget : {3'000'000'000, 40'000'000'000}) {
      const ModelLayout layout =
          Must(LayOut(absl::StrCat("preset: '", preset, "' managed: true budget_bytes: ", budget)));
      const uint64_t bytes = Must(LayOutSlab(layout.cache, /*managed=*/true)).info.bytes();
      EXPECT_LE(bytes, budget) << preset;
      EXPECT_GE(bytes, budget - (8 << 20)) << preset;
    }
  }
}

TEST(LayoutTest, LongerContextsGetMoreOfTheBudget) {
  const std::string spec =
      "preset: 'deepseek-v4-flash' budget_bytes: 10000000000 expected_context: ";
  const v1::Model chat = Must(LayOut(spec + "2048")).model;
  const v1::Model documents = Must(LayOut(spec + "200000")).model;
  EXPECT_GT(documents.pools(0).pages(), 2 * chat.pools(0).pages());
  EXPECT_LT(documents.pools(1).pages(), chat.pools(1).pages() / 2);
  const v1::Model sized =
      Must(LayOut("preset: 'glm-5' max_sequences: 3 expected_context: 6400 max_context: 8192"))
          .model;
  EXPECT_EQ(sized.pools(0).pages(), 1 + 3 * 100);
}

TEST(LayoutTest, TheDefaultsCoverEachPresetsLongestContext) {
  for (const std::string preset :
       {"deepseek-v4-flash", "deepseek-v4-pro", "deepseek-v4.1-flash", "deepseek-v3.2", "glm-5",
        "glm-5.2", "glm-5.3-flash", "deepseek-v3", "kimi-k2"}) {
    const v1::Model model = Must(LayOut("preset: '" + preset + "' max_sequences: 1")).model;
    EXPECT_GT((model.pools(0).pages() - 1) * model.pools(0).page_tokens(),
              model.config().max_position_embeddings())
        << preset;
    EXPECT_LE(WorkspaceBytes(model), MiB(kDefaultWorkspaceMib)) << preset;
  }
}

TEST(LayoutTest, TakesARanksHeadsAndLayers) {
  const ModelLayout layout = Must(
      LayOut("preset: 'deepseek-v4-flash' tensor_parallel_size: 8 first_layer: 41 layer_count: 3"));
  EXPECT_EQ(layout.model.heads(), 8);
  EXPECT_EQ(layout.model.spec().padded_heads(), 64);
  ASSERT_EQ(layout.model.layers_size(), 3);
  EXPECT_EQ(layout.model.layers(0).ratio(), 128);
  EXPECT_EQ(layout.model.layers(1).rope_table(), "compress_rope");
  EXPECT_EQ(layout.model.layers(2).rope_table(), "rope");
}

TEST(LayoutTest, EachLayerTypeHasItsOperations) {
  const v1::Model v4 = Must(LayOut("preset: 'deepseek-v4-flash'")).model;
  EXPECT_THAT(Kinds(v4.layers(0).prepare()), ElementsAre("qnorm_rope_kv_insert"));
  EXPECT_THAT(Kinds(v4.layers(2).prepare()),
              ElementsAre("qnorm_rope_kv_insert", "compress", "compress", "index_query"));
  EXPECT_THAT(Kinds(v4.decode_step()), ElementsAre("window_indices", "compressed_indices"));
  const v1::Model glm = Must(LayOut("preset: 'glm-5.2'")).model;
  EXPECT_THAT(Kinds(glm.layers(2).prepare()),
              ElementsAre("mla_insert", "pack_query", "index_key_insert", "index_query"));
  EXPECT_THAT(Kinds(glm.layers(3).prepare()), ElementsAre("mla_insert", "pack_query"));
  const v1::Model next = Must(LayOut("preset: 'glm-5.3-flash'")).model;
  EXPECT_THAT(Kinds(next.layers(0).decode()), ElementsAre("expand_pools", "remap_indices"));
}

// A family that has neither an indexer nor a line in any other file.
const bool kDenseRegistered = RegisterFamily({
    .model_types = {"dense"},
    .presets = {{"dense",
                 R"({"model_type": "dense", "num_hidden_layers": 2, "num_attention_heads": 4,
        "kv_lora_rank": 512, "qk_rope_head_dim": 0, "qk_nope_head_dim": 128, "dense_eps": 0.5})"}},
    .keys = "dense_eps",
    .read =
        [](const Keys&, const Keys& keys, v1::ModelConfig& config) {
          ReadLimits(keys, config, keys.Positive("dense_eps"), 4096);
          ReadLatent(keys, 0, config);
          SetLayerTypes(keys, {}, v1::LAYER_TYPE_INDEXED, config);
        },
    .kv_formats = {v1::PAGE_FORMAT_BF16},
    .page_tokens = {16},
    .add_layer =
        [](LayerBuilder& layer) {
          AddLatent(layer);
          AddLatentReads(layer);
        },
});

TEST(LayoutTest, AFamilyIsOneRegistrationAndNeedsNoIndexer) {
  const ModelLayout layout = Must(LayOut("preset: 'dense' managed: true max_step_tokens: 64"));
  EXPECT_EQ(layout.model.config().rms_norm_eps(), 0.5);
  EXPECT_EQ(layout.model.pools(0).page_bytes(), 2 * 16 * 1024);
  const v1::Layer& layer = layout.model.layers(1);
  EXPECT_THAT(Kinds(layer.prepare()), ElementsAre("mla_insert", "pack_query"));
  EXPECT_THAT(Kinds(layer.prefill()), ElementsAre("check_chunk", "gather_packed"));
  EXPECT_TRUE(layer.decode().ops().empty() && layer.prefill_keys().ops().empty());
  EXPECT_GE(WorkspaceBytes(layout.model), 2 * (64 * 4 + 4096) * 1024);

  v1::Cache cache;
  *cache.mutable_info()->mutable_model() = layout.model;
  const Batch batch = {.starts = {0, 0, 0}, .tokens = {100, 100, 100}};
  EXPECT_EQ(Must(Must(Layers::Of(cache)).Chunks(1, batch, 250'000)).size(), 2);
}

TEST(LayoutTest, ABatchReplacesACachesTableButNotItsBuffers) {
  const ModelLayout layout = Must(LayOut("preset: 'glm-5' layer_count: 1 managed: true"));
  v1::Cache cache;
  for (const auto& [name, tensor] : Must(LayOutSlab(layout.cache)).tensors)
    (*cache.mutable_tensors())[name] = tensor;
  v1::Tensor own;
  own.set_region(7);
  const Values call;
  Values batch = {{"rope", own}, {"steps", own}, {"context.slots", own}};
  for (const char* name :
       {"latent", "k_rope", "positions", "q_nope", "q_rope", "index_k", "index_q", "index_weights"})
    batch[name] = own;
  OpList list;
  ASSERT_OK(list.Add(layout.model.begin_step(), cache, {&call, &batch}));
  ASSERT_OK(list.Add(layout.model.layers(0).prepare(), cache, {&call, &batch}));
  EXPECT_EQ(list.ops[0].begin_step().steps().region(), 0);
  EXPECT_EQ(list.ops[1].mla_insert().rope_table().region(), 7);
}

TEST(LayoutTest, NamesWhatIsWrong) {
  const std::pair<const char*, const char*> cases[] = {
      {"", "preset or config_json"},
      {"config_json: '{}'", "config_json \"model_type\" is missing"},
      {"preset: 'glm-5' tensor_parallel_size: 3", "does not divide the model's 64 heads"},
      {"preset: 'glm-5' kv_format: PAGE_FORMAT_KV584", "takes PAGE_FORMAT_KV656"},
      {"preset: 'kimi-k2' kv_format: PAGE_FORMAT_KV656", "takes PAGE_FORMAT_BF16"},
      {"preset: 'glm-5' first_layer: 70 layer_count: 10",
       "layer_count is 10, but must be from 1 to 9"},
      {"preset: 'glm-5' max_draft_tokens: 17", "max_draft_tokens is 17"},
      {"preset: 'glm-5' max_context: 300000", "max_context is 300000"},
      {"preset: 'glm-5' budget_bytes: 1000000", "budget_bytes is 1000000, but one short sequence"},
      {"preset: 'glm-5.2' managed: true max_sequences: 65536", "block tables of over 1 GiB"},
      {"preset: 'glm-5.3-flash' layer_count: 3", "no layer with sparse attention"},
  };
  for (const auto& [spec, message] : cases) {
    EXPECT_FAILS(LayOut(spec), kInvalidArgument, message);
  }
}

}  // namespace
}  // namespace attnprep::service
