// A layer of V3.2 or GLM in two stages, and views that round once.
#include "tests/ops/sandbox.h"

namespace attnprep::tests {
namespace {

constexpr double kStageEps = 1e-6;

using StagesTest = DeviceTest;
ON_BOTH_DEVICES(StagesTest);

struct Tokens {
  Tokens(Sandbox& box, int large)
      : count(box.options().large ? large + box.Between(0, 9) : box.Between(1, 21)),
        position(box.Draw(count, 0, 49)),
        table(box.RopeTable(50, box.UsualOr({kFp32, kBf16}))),
        angles(box.Decode(table).values),
        positions(box.Integers(kInt64, position)) {}

  Reals Turned(const Reals& x, int64_t t, bool split = false) const {
    return Rope(x, Slice(angles, position[t], 64), 0, split);
  }
  // Of `row(t, i)` for each row i, `each` to a token.
  Reals All(int each, const std::function<Reals(int64_t, int64_t)>& row) const {
    Reals all;
    for (int64_t i = 0; i < count * each; ++i) all = Joined(std::move(all), row(i / each, i));
    return all;
  }

  int64_t count;
  Ints position;
  v1::Tensor table;
  Reals angles;
  v1::Tensor positions;
};

// ExpectNear's default slack is far less than a rounding to bf16 on the way would take.
void BeforeTheProjections(Sandbox& box) {
  const Tokens in(box, 260);
  const int64_t tokens = in.count;
  const int rank = box.OneOf({8, 1024, 1280, 1536, 2048}), columns = box.OneOf({4, 128, 2048});
  const bool split = box.Coin();
  Ints slot = box.Distinct(tokens - box.Between(0, 1), 320);
  for (int64_t& s : slot) s = box.Between(0, 5) ? s : -1;
  const v1::Tensor slots = box.Integers(kInt64, slot);
  const Reals q = box.Normals(tokens * rank), q_weight = box.Normals(rank),
              latent = box.Normals(tokens * 512), weight = box.Normals(512),
              k_rope = box.Normals(tokens * 64), key = box.Normals(tokens * 128),
              key_weight = box.Normals(128), key_bias = box.Normals(128);
  const v1::ViewRef kv =
      box.AddView(box.UsualOr({PAGE_FORMAT_KV656, PAGE_FORMAT_BF16, PAGE_FORMAT_FP8}), 64, 5,
                  "width: 576 round_once: true");
  const v1::ViewRef index = box.AddView(PAGE_FORMAT_INDEX_FP8, 64, 5, "round_once: true");
  const v1::Tensor q_out = box.Poisoned(kBf16, {tokens, rank}),
                   latent_out = box.Poisoned(kBf16, {tokens, 512}),
                   k_rope_out = box.Poisoned(kBf16, {tokens, 64}),
                   top_k = box.Floats(kFp32, {tokens, columns}, Reals(tokens * columns, 1), true);
  v1::Tensor indices = top_k;
  indices.set_dtype(kInt32);
  box.Run({MakeOp("rms_norm", {{"x", box.Floats(kBf16, {tokens, rank}, q)},
                               {"weight", box.Floats(box.OneOf({kBf16, kFp32}), {rank}, q_weight)},
                               {"eps", kStageEps},
                               {"out", q_out}}),
           MakeOp("mla_insert", {{"latent", box.Floats(kBf16, {tokens, 512}, latent)},
                                 {"k_rope", box.Floats(kBf16, {tokens, 64}, k_rope)},
                                 {"norm_weight", box.Floats(kBf16, {512}, weight)},
                                 {"eps", kStageEps},
                                 {"rope_table", in.table},
                                 {"positions", in.positions},
                                 {"slots", slots},
                                 {"view", kv},
                                 {"latent_out", latent_out},
                                 {"k_rope_out", k_rope_out}}),
           MakeOp("index_key_insert",
                  {{"k", box.Floats(kBf16, {tokens, 128}, key)},
                   {"norm_weight", box.Floats(kFp32, {128}, key_weight)},
                   {"norm_bias", box.Floats(kFp32, {128}, key_bias)},
                   {"eps", kStageEps},
                   {"rotation", split ? v1::ROTATION_FIRST_SPLIT : v1::ROTATION_FIRST_ADJACENT},
                   {"rope_table", in.table},
                   {"positions", in.positions},
                   {"slots", slots},
                   {"view", index}}),
           MakeOp("clear_indices", {{"indices_out", indices}})});
  if (box.options().wild) return;

  const auto normed = [&](int64_t t, int64_t) {
    return RmsNorm(Slice(latent, t, 512), kStageEps, weight);
  };
  const auto turned = [&](int64_t t, int64_t) { return in.Turned(Slice(k_rope, t, 64), t); };
  ExpectNear(box.Decode(q_out), in.All(1, [&](int64_t t, int64_t) {
    return RmsNorm(Slice(q, t, rank), kStageEps, q_weight);
  }));
  ExpectNear(box.Decode(latent_out), in.All(1, normed));
  ExpectNear(box.Decode(k_rope_out), in.All(1, turned));
  EXPECT_EQ(box.Integers(indices), Ints(tokens * columns, -1));
  for (size_t t = 0; t < slot.size(); ++t) {
    if (slot[t] < 0) continue;
    ExpectNear(box.Decode(kv, slot[t]), Joined(normed(t, 0), turned(t, 0)));
    ExpectNear(box.Decode(index, slot[t]),
               in.Turned(LayerNorm(Slice(key, t, 128), kStageEps, key_weight, key_bias), t, split));
  }
  box.ExpectOnlyWritten(kv, slot);
  box.ExpectOnlyWritten(index, slot);
}

void AfterTheProjections(Sandbox& box) {
  const Tokens in(box, 260);
  const int64_t tokens = in.count;
  const int heads = box.Between(1, 9), index_heads = box.options().large ? 64 : box.Between(1, 9);
  const bool split = box.Coin();
  const Reals q = box.Normals(tokens * heads * 64),
              index_q = box.Normals(tokens * index_heads * 128);
  const v1::Tensor q_rope = box.Floats(kBf16, {tokens, heads, 64}, q),
                   q_out = box.Coin() ? q_rope : box.Poisoned(kBf16, {tokens, heads, 64}),
                   values = box.Poisoned(kFp8, {tokens, index_heads, 128}),
                   scales = box.Poisoned(kFp32, {tokens, index_heads});
  const Ops ops = {
      MakeOp("rotate_query", {{"q_rope", q_rope},
                              {"rope_table", in.table},
                              {"positions", in.positions},
                              {"q_out", q_out}}),
      MakeOp("index_query",
             {{"q", box.Floats(kBf16, {tokens, index_heads, 128}, index_q)},
              {"weights", box.Floats(kBf16, {tokens, index_heads}, Reals(tokens * index_heads, 1))},
              {"softmax_scale", 1.0},
              {"head_scale", 1.0},
              {"rotation", split ? v1::ROTATION_FIRST_SPLIT : v1::ROTATION_FIRST_ADJACENT},
              {"rope_table", in.table},
              {"positions", in.positions},
              {"view", box.AddView(PAGE_FORMAT_INDEX_FP8, 1, 1, "round_once: true")},
              {"values_out", values},
              {"weights_out", scales}})};
  if (box.Coin()) {
    box.Run(ops);
  } else {
    for (const v1::Operation& op : ops) box.Run(Ops{op});
  }
  if (box.options().wild) return;

  ExpectNear(box.Decode(q_out),
             in.All(heads, [&](int64_t t, int64_t i) { return in.Turned(Slice(q, i, 64), t); }));
  const Reals scale = box.Decode(scales).values;
  ExpectNear(box.Decode(values), in.All(index_heads, [&](int64_t t, int64_t i) {
    return Times(in.Turned(Slice(index_q, i, 128), t, split), 1 / scale[i]);
  }));
}

void Fp8Query(Sandbox& box) {
  const Tokens in(box, 70);
  const int heads = box.Between(1, 9);
  const Reals nope = box.Normals(in.count * heads * 512), rope = box.Normals(in.count * heads * 64);
  const Outputs out = box.Run(
      "pack_query", {{"q_nope", box.Floats(kBf16, {in.count, heads, 512}, nope)},
                     {"q_rope", box.Floats(kBf16, {in.count, heads, 64}, rope)},
                     {"rope_table", in.table},
                     {"positions", in.positions},
                     {"q_scale", 0.3},
                     {"view", box.AddView(PAGE_FORMAT_FP8, 1, 1, "width: 576 round_once: true")}});
  if (box.options().wild) return;
  ExpectNear(box.Decode(out.at("q_out")), in.All(heads, [&](int64_t t, int64_t i) {
    return Times(Joined(Slice(nope, i, 512), in.Turned(Slice(rope, i, 64), t)), 1 / 0.3);
  }));
}

TEST_P(StagesTest, BeforeTheProjections) { RunScenario(BeforeTheProjections, kRounding); }
TEST_P(StagesTest, AfterTheProjections) { RunScenario(AfterTheProjections, kExact); }
TEST_P(StagesTest, AnFp8QueryRoundsOnceIfItsPagesDo) { RunScenario(Fp8Query, kExact); }

TEST_P(StagesTest, AnyNumberOfIndicesIsCleared) {
  Sandbox box(GetParam());
  for (const int columns : {1, 7, 515}) {
    const v1::Tensor indices = box.Integers(kInt32, Ints(columns, 3), {1, columns});
    box.Run("clear_indices", {{"indices_out", indices}});
    EXPECT_EQ(box.Integers(indices), Ints(columns, -1));
  }
}

TEST_P(StagesTest, V4sInsertRefusesAViewThatRoundsOnce) {
  Sandbox box(GetParam());
  const auto refused =
      box.TryRun({MakeOp("qnorm_rope_kv_insert",
                         {{"kv", box.Floats(kBf16, {1, 512}, box.Normals(512))},
                          {"slots", box.Integers(kInt64, {0})},
                          {"view", box.AddView(PAGE_FORMAT_BF16, 1, 1, "round_once: true")}})});
  EXPECT_THAT(refused.status().message(), testing::HasSubstr("view has round_once"));
}

}  // namespace
}  // namespace attnprep::tests
