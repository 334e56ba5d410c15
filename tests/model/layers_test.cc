#include <bit>
#include <cmath>
#include <cstring>
#include <vector>

#include "absl/strings/str_replace.h"
#include "tests/model/toy_test.h"

namespace attnprep::test {
namespace {

using ::testing::SizeIs;
using Row = std::vector<double>;
using LayersTest = ToyTest;
ON_BOTH_DEVICES(LayersTest);

constexpr int kUnrotated = 448;

Row Normalized(Row row, std::span<const float> weight) {
  double squares = 0;
  for (const double x : row) squares += x * x;
  for (size_t d = 0; d < row.size(); ++d) row[d] *= weight[d] / std::sqrt(squares / 512 + 1e-6);
  return row;
}

Row KvRow(uint32_t layer, const char* input, uint32_t id) {
  const std::span<const float> kv = ToyEngine::Input(layer, input, id, 512);
  return Normalized({kv.begin(), kv.end()}, ToyEngine::Input(layer, "kv_norm", 0, 512));
}

Row CompressedRow(uint32_t layer, int ratio, const TokenIds& tokens, int group) {
  const int halves = ratio == 4 ? 2 : 1;
  const std::span<const float> ape = ToyEngine::Input(layer, "ape", 0, ratio * halves * 512);
  Row sums(512);
  Row row(512);
  for (int position = std::max(0, (group + 1 - halves) * ratio); position < (group + 1) * ratio;
       ++position) {
    const float* input =
        ToyEngine::Input(layer, "kv_score", tokens[position], halves * 1024).data();
    const int half = halves == 2 && position / ratio == group ? 512 : 0;
    for (int d = 0; d < 512; ++d) {
      const double e = std::exp(double{input[halves * 512 + half + d]} +
                                ape[position % ratio * halves * 512 + half + d]);
      sums[d] += e;
      row[d] += e * input[half + d];
    }
  }
  for (int d = 0; d < 512; ++d) row[d] /= sums[d];
  return Normalized(row, ToyEngine::Input(layer, "compress_norm", 0, 512));
}

// Within the rounding of bf16.
void ExpectRows(const std::string& actual, size_t width, const std::vector<Row>& expected) {
  ASSERT_EQ(actual.size(), expected.size() * width * 2);
  int wrong = 0;
  for (size_t r = 0; r < expected.size(); ++r) {
    for (int d = 0; d < kUnrotated; ++d) {
      uint16_t bits = 0;
      std::memcpy(&bits, &actual[2 * (r * width + d)], 2);
      const double error = std::bit_cast<float>(uint32_t{bits} << 16) - expected[r][d];
      if (!(std::abs(error) <= std::abs(expected[r][d]) / 128 + 1e-4)) ++wrong;
    }
  }
  EXPECT_EQ(wrong, 0);
}

TEST_P(LayersTest, V4LayersStoreWhatTheFormulasSay) {
  for (const bool row_state : {false, true}) {
    v1::ModelSpec spec = ToySpec();
    spec.set_kv_format(v1::PAGE_FORMAT_BF16);
    spec.set_row_state(row_state);
    ToyEngine engine(client(), row_state ? "rows" : "online", spec);
    const uint64_t sequence = Must(engine.sequences().Create("a")).id();
    const TokenIds tokens = Ids(1, 262);
    uint32_t done = 0;
    for (const uint32_t count : {101, 1, 5, 140, 3}) {
      engine.Extend(sequence, Ids(1 + done, count));
      done += count;
    }
    const ToyEngine::Sight sight = engine.Peek(sequence, Ids(1 + done, 262 - done));
    for (const auto [layer, ratio] : {std::pair(0, 0), {1, 4}, {2, 128}}) {
      std::vector<Row> expected;
      for (int g = 0; ratio > 0 && g < 262 / ratio; ++g)
        expected.push_back(CompressedRow(layer, ratio, tokens, g));
      for (int position = 262 - 128; position < 262; ++position)
        expected.push_back(KvRow(layer, "kv", tokens[position]));
      ExpectRows(sight[layer].rows, 512, expected);
    }
    EXPECT_THAT(sight[1].index_keys, SizeIs(262 / 4 * 132));
  }
}

TEST_P(LayersTest, ALayerSelectsFromScoresAndFinishesAfterAttention) {
  ToyEngine engine(client(), "v4", ToySpec());
  const uint64_t sequence = Must(engine.sequences().Create("a")).id();
  engine.Extend(sequence, Ids(1, 12));
  ModelRunner& runner = engine.runner();
  Must(runner.Begin(runner.layers().BatchOf(Must(engine.sequences().Append({{sequence, 1}})))));
  const auto read = [&](const Outputs& outputs, const char* name) {
    return Must(client()->Read(*outputs.Find(name)));
  };

  const v1::Tensor scores = InlineTensor<float>(v1::DATA_TYPE_FLOAT32, {4, 3, 2, 1}, {1, 4});
  const Outputs selected = Must(runner.Decode(1, {{"scores", scores}}));
  EXPECT_EQ(read(selected, "lengths"), std::string("\3\0\0\0", 4));
  const Outputs given = Must(runner.Decode(1, {{"top_k", *selected.Find("top_k_out")}}));
  EXPECT_EQ(read(selected, "indices"), read(given, "indices"));

  const v1::Tensor ones =
      InlineTensor(v1::DATA_TYPE_BFLOAT16, std::vector<uint16_t>(512, 0x3F80), {1, 1, 512});
  const Outputs finished = Must(runner.Finish(1, {{"attention", ones}, {"group_heads", 1U}}));
  // 256, beside a scale of 2^-8.
  EXPECT_EQ(read(finished, "values_out").substr(0, 384), std::string(384, 0x78));
}

TEST_P(LayersTest, LatentLayersStoreWhatTheFormulasSay) {
  for (const std::string type : {"deepseek_v32", "glm5_next"}) {
    v1::ModelSpec spec = ToySpec(type);
    spec.set_kv_format(v1::PAGE_FORMAT_BF16);
    ToyEngine engine(client(), type, spec);
    const uint64_t sequence = Must(engine.sequences().Create("a")).id();
    engine.Extend(sequence, Ids(1, 70));
    std::vector<Row> expected;
    for (const uint32_t id : Ids(1, 73)) expected.push_back(KvRow(2, "latent", id));
    ExpectRows(engine.Peek(sequence, Ids(71, 3)).back().rows, type == "glm5_next" ? 512 : 576,
               expected);
  }
}

TEST_P(LayersTest, AnyMixOfDecodeAndPrefillSeesWhatEachRequestSeesAlone) {
  const std::pair<const char*, v1::PageFormat> cases[] = {{"deepseek_v4", v1::PAGE_FORMAT_KV584},
                                                          {"deepseek_v4", v1::PAGE_FORMAT_FP8},
                                                          {"deepseek_v32", v1::PAGE_FORMAT_KV656},
                                                          {"glm_moe_dsa", v1::PAGE_FORMAT_FP8},
                                                          {"glm5_next", v1::PAGE_FORMAT_KV656}};
  const std::vector<uint32_t> lengths = {255, 130, 0, 61};
  const std::vector<TokenIds> tokens = {Ids(5000, 1), Ids(5100, 3), Ids(5200, 2), Ids(5300, 70)};
  for (const auto& [type, format] : cases) {
    const std::string name = absl::StrCat(type, "-", format);
    SCOPED_TRACE(name);
    v1::ModelSpec spec = ToySpec(type);
    spec.set_kv_format(format);
    if (format == v1::PAGE_FORMAT_FP8) spec.set_index_format(v1::PAGE_FORMAT_INDEX_MXFP4);
    ToyEngine engine(client(), name, spec);
    std::vector<Sequences::Tokens> batch;
    std::vector<ToyEngine::Sight> alone;
    for (size_t b = 0; b < lengths.size(); ++b) {
      batch.push_back({Must(engine.sequences().Create(absl::StrCat(b))).id(),
                       static_cast<uint32_t>(tokens[b].size())});
      if (lengths[b] > 0) engine.Extend(batch[b].sequence, Ids(1000 * b + 1, lengths[b]));
      alone.push_back(engine.Peek(batch[b].sequence, tokens[b]));
    }
    // The second has room for only one request in a chunk.
    for (const auto [decode, chunk_bytes] : {std::pair(0U, 0U), {1, 1}, {2, 0}, {4, 0}}) {
      const v1::Step step = Must(engine.sequences().Append(batch, 80, 6));
      const auto sights = engine.Run(
          step, tokens, {.look = true, .decode_requests = decode, .chunk_bytes = chunk_bytes});
      Must(engine.sequences().Commit(step.step(), {0, 0, 0, 0}));
      for (size_t b = 0; b < batch.size(); ++b) {
        ToyEngine::Sight expected = alone[b];
        for (ToyEngine::Seen& seen : expected) {
          if (b < decode) seen.index_keys.clear();
        }
        EXPECT_EQ(sights[b], expected) << "request " << b << " with " << decode << " decoding";
      }
    }
  }
  ExpectNoFaults();
}

TEST_P(LayersTest, ChunksFitTheirBytes) {
  for (const std::string type : {"deepseek_v4", "glm5_next"}) {
    ToyEngine engine(client(), type, ToySpec(type));
    std::vector<Sequences::Tokens> batch;
    for (const uint32_t count : {1, 200, 150, 180, 90, 200}) {
      batch.push_back({Must(engine.sequences().Create(absl::StrCat(batch.size()))).id(), count});
    }
    ModelRunner& runner = engine.runner();
    Must(runner.Begin(runner.layers().BatchOf(Must(engine.sequences().Append(batch)), 1)));
    const uint64_t limit = type == "deepseek_v4" ? 800'000 : 5'000'000;
    const std::vector<Chunk> chunks = Must(runner.Chunks(2, limit));
    EXPECT_GT(chunks.size(), 1);
    EXPECT_LT(chunks.size(), 5);
    uint32_t next = 1;
    for (const Chunk& chunk : chunks) {
      EXPECT_EQ(chunk.first_request, next);
      next += chunk.requests;
      Values top_k;
      if (type == "glm5_next") {
        top_k["top_k"] = InlineTensor(v1::DATA_TYPE_INT32, std::vector<int32_t>(chunk.tokens * 256),
                                      {chunk.tokens, 256});
      }
      const Outputs outputs = Must(runner.Prefill(2, chunk, top_k));
      uint64_t bytes = 0;
      for (const char* name : {"gathered_kv", "top_k_tokens", "indices", "lengths"}) {
        if (const v1::Tensor* tensor = outputs.Find(name))
          bytes += Must(runtime::DenseBytes(tensor->dtype(), tensor->shape()));
      }
      EXPECT_LE(bytes, limit);
    }
    EXPECT_EQ(next, batch.size());
  }
}

TEST_P(LayersTest, AnEnginesOwnTablesGiveTheSameRows) {
  v1::ModelSpec spec = ToySpec("deepseek_v32");
  ToyEngine managed(client(), "managed", spec);
  spec.set_managed(false);
  ToyEngine engine(client(), "own", spec);
  const std::vector<int32_t> pages = {7, 0};
  std::vector<int64_t> positions;
  std::vector<int64_t> slots;
  for (int t = 0; t < 100; ++t) {
    positions.push_back(t);
    slots.push_back(pages[t / 64] * 64 + t % 64);
  }
  v1::BlockTable table;
  *table.mutable_table() = InlineTensor(v1::DATA_TYPE_INT32, pages, {1, 2});
  const Batch batch = {
      .values = {{"positions", InlineTensor(v1::DATA_TYPE_INT64, positions)},
                 {"token_to_request", InlineTensor(v1::DATA_TYPE_INT32, std::vector<int32_t>(100))},
                 {"context.slots", InlineTensor(v1::DATA_TYPE_INT64, slots)},
                 {"context.table", table}},
      .starts = {0},
      .tokens = {100}};
  EXPECT_EQ(engine.Run(batch, {Ids(1, 100)}, {.look = true})[0],
            managed.Peek(Must(managed.sequences().Create("a")).id(), Ids(1, 100)));
  EXPECT_FAILS(engine.sequences().Create("a"), kFailedPrecondition, "`managed`");
}

TEST_P(LayersTest, MistakesAreNamed) {
  ToyEngine engine(client(), "cache", ToySpec());
  ModelRunner& runner = engine.runner();
  const uint64_t sequence = Must(engine.sequences().Create("a")).id();
  Must(runner.Begin(runner.layers().BatchOf(Must(engine.sequences().Append({{sequence, 1}})), 1)));
  EXPECT_FAILS(runner.Prepare(0, {{"q", v1::Tensor()}}), kInvalidArgument,
               R"(layer 0: "kv" is missing)");
  EXPECT_FAILS(runner.Prepare(0, {{"query", v1::Tensor()}}), kInvalidArgument,
               R"("query" is none of)");
  EXPECT_FAILS(runner.Prepare(0, {{"q", 1U}}), kInvalidArgument, R"("q" must be a Tensor)");
  EXPECT_FAILS(runner.Prepare(3, {}), kOutOfRange, "no layer 3");
  EXPECT_FAILS(runner.SetWeight(0, "ape", {}), kInvalidArgument, "but: kv_norm");
  EXPECT_FAILS(runner.SetWeight(1, "ape", std::vector<float>(9)), kInvalidArgument,
               "fp32 [4, 1024]");
}

TEST_P(LayersTest, AttachingWithAnotherModelNamesTheDifferences) {
  const ToyEngine engine(client(), "cache", ToySpec());
  v1::CreateCacheRequest request;
  request.set_name("cache");
  request.set_open_existing(true);
  v1::ModelSpec& spec = *request.mutable_model() = ToySpec();
  spec.set_hadamard(true);
  spec.set_config_json(absl::StrReplaceAll(spec.config_json(), {{"160000", "170000"}}));
  const absl::StatusOr<Cache> cache = client()->CreateCache(request);
  EXPECT_FAILS(cache, kFailedPrecondition, "spec.hadamard: false -> true");
  EXPECT_FAILS(cache, kFailedPrecondition, "compress_rope.base: 160000 -> 170000");
}

}  // namespace
}  // namespace attnprep::test
