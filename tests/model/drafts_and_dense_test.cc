// The layer calls that only some layers or engines need.
#include <cstring>
#include <string>
#include <vector>

#include "tests/model/toy_test.h"

namespace attnprep::test {
namespace {

class SpecialLayersTest : public ToyTest {
 protected:
  // bf16 whose bits count up from those of 1.
  static v1::Tensor Ramp(const std::vector<int64_t>& shape) {
    std::vector<uint16_t> bits(runtime::DenseBytes(v1::DATA_TYPE_BFLOAT16, shape).value() / 2);
    for (size_t i = 0; i < bits.size(); ++i) bits[i] = 0x3F80 + i % 251;
    return InlineTensor(v1::DATA_TYPE_BFLOAT16, bits, shape);
  }

  std::string Bytes(const Outputs& outputs, const char* name) {
    return Must(client()->Read(*outputs.Find(name)));
  }

  std::vector<int32_t> Numbers(const Outputs& outputs, const char* name) {
    const std::string bytes = Bytes(outputs, name);
    std::vector<int32_t> values(bytes.size() / sizeof(int32_t));
    std::memcpy(values.data(), bytes.data(), bytes.size());
    return values;
  }
};
ON_BOTH_DEVICES(SpecialLayersTest);

TEST_P(SpecialLayersTest, ADraftBlockSeesOneRowBeforeTheCausalWindow) {
  v1::ModelSpec spec = ToySpec();
  spec.mutable_config_json()->insert(1, R"("dspark_block_size": 5, )");
  spec.set_first_layer(5);
  ToyEngine engine(client(), "drafts", spec);
  ModelRunner& runner = engine.runner();
  const uint64_t sequence = Must(engine.sequences().Create("a")).id();
  const v1::Step context = Must(engine.sequences().Append({{sequence, 191}}));
  Must(runner.Begin(runner.layers().BatchOf(context)));
  EXPECT_EQ(Must(runner.Prepare(5, {{"context_kv", Ramp({191, 512})}})).Find("q_out"), nullptr);
  ASSERT_OK(runner.End());
  Must(engine.sequences().Commit(context.step()));

  const Outputs* causal =
      Must(runner.Begin(runner.layers().BatchOf(Must(engine.sequences().Append({{sequence, 5}})))));
  const std::vector<int32_t> windows = Numbers(*causal, "window_indices");
  const Outputs block = Must(runner.Decode(5, {}));
  EXPECT_EQ(Numbers(block, "lengths"), std::vector<int32_t>(5, 133));
  const std::vector<int32_t> rows = Numbers(block, "indices");
  ASSERT_EQ(rows.size(), 5 * 192);
  // Position 63 ends a page of its own. Then come the first token's window and the later tokens.
  EXPECT_TRUE(rows[0] >= 64 && rows[0] % 64 == 63) << rows[0];
  std::vector<int32_t> want = {rows[0]};
  want.insert(want.end(), windows.begin(), windows.begin() + 128);
  want.insert(want.end(), windows.end() - 4, windows.end());
  want.resize(192, -1);
  for (int t = 0; t < 5; ++t) {
    EXPECT_EQ(std::vector(rows.begin() + t * 192, rows.begin() + (t + 1) * 192), want) << t;
  }
  ExpectNoFaults();
}

TEST_P(SpecialLayersTest, RowsAndARangeOfQueriesComeApart) {
  v1::ModelSpec spec = ToySpec();
  spec.set_layer_count(1);
  ToyEngine engine(client(), "pieces", spec);
  ModelRunner& runner = engine.runner();
  const int64_t heads = runner.layers().model().heads();
  const uint64_t sequence = Must(engine.sequences().Create("a")).id();
  const v1::Step step = Must(engine.sequences().Append({{sequence, 3}}));
  Must(runner.Begin(runner.layers().BatchOf(step)));
  v1::Tensor q = Ramp({3, heads, 512});
  const std::string all = Bytes(Must(runner.PreparePieces(0, {{"query"}}, {{"q", q}})), "q_out");
  q.set_shape(0, 1);
  q.set_offset(2 * heads * 1024);
  const Outputs last = Must(runner.PreparePieces(0, {{"query", "index_query"}, 2, 1}, {{"q", q}}));
  EXPECT_TRUE(Bytes(last, "q_out") == all.substr(all.size() / 3 * 2));
  const Outputs normed =
      Must(runner.PreparePieces(0, {{"norm"}},
                                {{"q_lora", Ramp({3, 512})},
                                 {"q_norm", Ramp({512})},
                                 {"scale_layout", uint32_t{v1::SCALE_LAYOUT_PACKED}}}));
  EXPECT_EQ(Bytes(normed, "q_lora_out").size(), 3 * 512);
  EXPECT_EQ(Bytes(normed, "q_lora_scales").size(), 4 * sizeof(int32_t));
  EXPECT_FAILS(runner.PreparePieces(0, {{"queries"}}, {}), kInvalidArgument, "none of the pieces");
  EXPECT_FAILS(runner.PreparePieces(0, {{"rows"}, 0, 2}, {}), kInvalidArgument, "no range");
  EXPECT_EQ(Must(runner.PreparePieces(0, {{"rows"}}, {{"kv", Ramp({3, 512})}})).Find("q_out"),
            nullptr);
  ASSERT_OK(runner.End());
  EXPECT_EQ(Must(engine.sequences().Commit(step.step())).lengths(0), 3);
  ExpectNoFaults();
}

TEST_P(SpecialLayersTest, ABoundedReplaysWindowsBeginAtItsStart) {
  v1::ModelSpec spec = ToySpec();
  spec.set_layer_count(1);
  ToyEngine engine(client(), "replay", spec);
  ModelRunner& runner = engine.runner();
  const uint64_t sequence = Must(engine.sequences().Create("a")).id();
  const v1::Step context = Must(engine.sequences().Append({{sequence, 50}}));
  Must(runner.Begin(runner.layers().BatchOf(context)));
  Must(runner.PreparePieces(0, {{"rows"}}, {{"kv", Ramp({50, 512})}}));
  ASSERT_OK(runner.End());
  Must(engine.sequences().Commit(context.step()));

  Batch batch = runner.layers().BatchOf(Must(engine.sequences().Append({{sequence, 3}})));
  batch.replay_starts = {48};
  EXPECT_FAILS(runner.Begin(batch), kInvalidArgument, "must be prefill");
  batch.decode_requests = 0;
  Must(runner.Begin(batch));
  EXPECT_EQ(Numbers(Must(runner.Prefill(0, Must(runner.Chunks(0)).at(0))), "lengths"),
            (std::vector{3, 4, 5}));
  ExpectNoFaults();
}

TEST_P(SpecialLayersTest, DensePrefillMakesKeysOfTheRowsThatItGathered) {
  v1::ModelSpec spec = ToySpec();
  spec.set_preset("kimi-k2");
  spec.set_tensor_parallel_size(32);
  spec.set_padded_heads(2);
  spec.set_layer_count(1);
  spec.set_max_context(1024);
  ToyEngine engine(client(), "dense", spec);
  ModelRunner& runner = engine.runner();
  const uint64_t sequence = Must(engine.sequences().Create("a")).id();
  Must(runner.Begin(runner.layers().BatchOf(Must(engine.sequences().Append({{sequence, 70}})))));
  const v1::Tensor k_rope = Ramp({70, 64}), k_nope = Ramp({70, 2, 128});
  Must(runner.Prepare(0, {{"latent", Ramp({70, 512})},
                          {"k_rope", k_rope},
                          {"q_nope", Ramp({70, 2, 512})},
                          {"q_rope", Ramp({70, 2, 64})}}));
  const Outputs gathered = Must(runner.Prefill(0, Must(runner.Chunks(0)).at(0)));
  const std::string rows = Bytes(gathered, "gathered_kv");
  EXPECT_EQ(rows.substr(1024, 128), k_rope.data().substr(0, 128));  // Position 0 is not turned.

  v1::Tensor tails = *gathered.Find("gathered_kv");
  tails.set_offset(tails.offset() + 1024);
  tails.set_shape(1, 64);
  tails.clear_strides();
  for (const int64_t stride : {576, 1}) tails.add_strides(stride);
  std::string want;
  for (size_t key = 0; key < size_t{70} * 2; ++key) {
    want += k_nope.data().substr(key * 256, 256) + rows.substr(key / 2 * 1152 + 1024, 128);
  }
  EXPECT_TRUE(Bytes(Must(runner.ConcatKeys(0, {{"k_nope", k_nope}, {"k_rope", tails}})), "keys") ==
              want);
  ExpectNoFaults();
}

}  // namespace
}  // namespace attnprep::test
