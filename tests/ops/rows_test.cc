// Queries and inserts, on random shapes against their formulas.
#include <cmath>

#include "tests/ops/sandbox.h"

namespace attnprep::tests {
namespace {

constexpr double kRowEps = 1e-5;
constexpr double kBf16Step = 1.0 / 256;  // Relative; the slack for a rounding on the way.

// Tokens with random positions, and distinct slots of which some are padding or missing.
struct Batch {
  Batch(Sandbox& box, int large_tokens)
      : tokens(box.options().large ? large_tokens + box.Between(0, 9) : box.Between(1, 21)),
        page_rows(box.OneOf({1, 2, 7, 64})),
        pages(tokens / page_rows + 2),
        position(box.Draw(tokens, 0, 49)),
        slot(box.Distinct(tokens - box.Between(0, 1), pages * page_rows)),
        table(box.RopeTable(50, box.UsualOr({kFp32, kBf16}))),
        angles(box.Decode(table).values) {
    for (int64_t& s : slot) s = box.Between(0, 5) ? s : -1;
    positions = box.Integers(kInt64, position);
    slots = box.Integers(kInt64, slot);
  }

  Reals AnglesOf(int64_t t) const { return Slice(angles, position[t], 64); }
  void AddRope(Settings& settings) const {
    settings.insert(settings.end(), {{"positions", positions}, {"rope_table", table}});
  }
  // Checks each token's row, and that no other byte of the view changed.
  void ExpectRows(Sandbox& box, const v1::ViewRef& view, const std::function<Reals(int64_t)>& want,
                  double slack) const {
    for (size_t t = 0; t < slot.size(); ++t) {
      if (slot[t] >= 0) ExpectNear(box.Decode(view, slot[t]), want(t), slack);
    }
    box.ExpectOnlyWritten(view, slot);
  }

  int64_t tokens;
  int page_rows;
  int pages;
  Ints position, slot;
  v1::Tensor table;
  Reals angles;
  v1::Tensor positions, slots;
};

// All heads of all tokens, with zeros for the padded heads.
Reals Heads(int64_t tokens, int heads, int padded, int width,
            const std::function<Reals(int64_t, int64_t)>& row) {
  Reals all;
  for (int64_t t = 0; t < tokens; ++t) {
    for (int h = 0; h < padded; ++h)
      all = Joined(std::move(all), h < heads ? row(t, t * heads + h) : Reals(width));
  }
  return all;
}

void WindowInsert(Sandbox& box, bool skip_q_norm) {
  const Batch b(box, 70);
  const v1::DataType wanted = box.UsualOr({kBf16, kBf16, kFp16});
  const v1::PageFormat format =
      box.UsualOr({PAGE_FORMAT_KV584, PAGE_FORMAT_KV528, PAGE_FORMAT_BF16, PAGE_FORMAT_FP8});
  const v1::DataType dtype = format == PAGE_FORMAT_BF16 ? kBf16 : wanted;
  const bool fp8 = format == PAGE_FORMAT_FP8;
  const int heads = box.Between(1, 9),
            padded = box.options().large ? 64 : box.OneOf({heads, heads, 16});
  const Reals q = box.Normals(b.tokens * heads * 512, dtype),
              kv = box.Normals(b.tokens * 512, dtype);
  const Reals weight = box.Coin() ? box.Normals(512) : Reals{};
  const v1::ViewRef view = box.AddView(format, b.page_rows, b.pages);
  const v1::Tensor q_in = box.Floats(dtype, {b.tokens, heads, 512}, q);
  const v1::Tensor out = !fp8 && padded == heads && box.Coin()
                             ? q_in
                             : box.Poisoned(fp8 ? kFp8 : dtype, {b.tokens, padded, 512});
  Settings settings = {{"q", q_in},        {"kv", box.Floats(dtype, {b.tokens, 512}, kv)},
                       {"slots", b.slots}, {"eps", kRowEps},
                       {"view", view},     {"padded_heads", padded},
                       {"q_out", out},     {"skip_q_norm", int{skip_q_norm}}};
  b.AddRope(settings);
  if (!weight.empty())
    settings.emplace_back("kv_norm_weight", box.Floats(box.OneOf({kBf16, kFp32}), {512}, weight));
  if (fp8) settings.insert(settings.end(), {{"kv_scale", 0.25}, {"q_scale_inv", 3}});
  box.Run("qnorm_rope_kv_insert", settings);
  if (box.options().wild) return;

  ExpectNear(box.Decode(out), Heads(b.tokens, heads, padded, 512, [&](int64_t t, int64_t row) {
               const Reals x = Slice(q, row, 512);
               return Times(Rope(skip_q_norm ? x : RmsNorm(x, kRowEps), b.AnglesOf(t), 448),
                            fp8 ? 3 : 1);
             }));
  const auto row = [&](int64_t t) {
    const Reals x = Slice(kv, t, 512);
    return Times(Rope(weight.empty() ? x : RmsNorm(x, kRowEps, weight), b.AnglesOf(t), 448),
                 fp8 ? 4 : 1);
  };
  // Groups are quantized from bf16, which unrotated bf16 inputs are already.
  const double slack = format == PAGE_FORMAT_KV528 || dtype == kFp16 ? kBf16Step : 1e-5;
  b.ExpectRows(box, view, row, weight.empty() ? slack : 16 * kBf16Step);
}

void MlaInsert(Sandbox& box, bool normalizes) {
  const Batch b(box, 1030);
  const v1::PageFormat format =
      box.UsualOr({PAGE_FORMAT_KV656, PAGE_FORMAT_KV656, PAGE_FORMAT_BF16, PAGE_FORMAT_FP8});
  const int rope_width = box.OneOf({64, 64, 0}),
            width = format == PAGE_FORMAT_KV656 ? 576 : 512 + rope_width;
  const bool rotates = rope_width > 0 && box.Coin(),
             linear = format == PAGE_FORMAT_KV656 && box.UsualOr({false, true});
  const Reals latent = box.Normals(b.tokens * 512), k_rope = box.Normals(b.tokens * rope_width),
              weight = box.Normals(512);
  const v1::ViewRef view = box.AddView(
      format, b.page_rows, b.pages,
      absl::StrCat("width: ", width, linear ? " scale_rule: SCALE_RULE_LINEAR_MIN" : ""));
  Settings settings = {{"latent", box.Floats(kBf16, {b.tokens, 512}, latent)},
                       {"k_rope", box.Floats(kBf16, {b.tokens, rope_width}, k_rope)},
                       {"slots", b.slots},
                       {"view", view},
                       {"kv_scale", 0.3},
                       {"eps", kRowEps}};
  if (rotates) b.AddRope(settings);
  if (normalizes) settings.emplace_back("norm_weight", box.Floats(kBf16, {512}, weight));
  box.Run("mla_insert", settings);
  if (box.options().wild) return;

  const auto row = [&](int64_t t) {
    const Reals x = Slice(latent, t, 512),
                k = rope_width ? Slice(k_rope, t, 64) : Reals(width - 512);
    return Times(Joined(normalizes ? RmsNorm(x, kRowEps, weight) : x,
                        rotates ? Rope(k, b.AnglesOf(t), 0) : k),
                 format == PAGE_FORMAT_FP8 ? 1 / 0.3 : 1);
  };
  b.ExpectRows(box, view, row, rotates || normalizes ? kBf16Step : 1e-6);
}

void PackQuery(Sandbox& box) {
  const Batch b(box, 70);
  const int heads = box.Between(1, 9), padded = box.options().large ? 63 : box.OneOf({heads, 12});
  const int rope_width = box.OneOf({64, 64, 0});
  const bool fp8 = box.Coin(), rotates = rope_width > 0 && box.Coin(), pads = box.Coin();
  const int width = rope_width > 0 || pads ? 576 : 512;
  const Reals nope = box.Normals(b.tokens * heads * 512),
              rope = box.Normals(b.tokens * heads * rope_width);
  Settings settings = {{"q_nope", box.Floats(kBf16, {b.tokens, heads, 512}, nope)},
                       {"q_rope", box.Floats(kBf16, {b.tokens, heads, rope_width}, rope)},
                       {"pad_rope", int{pads}},
                       {"padded_heads", padded}};
  if (fp8) settings.emplace_back("q_scale", 0.3);
  if (rotates) b.AddRope(settings);
  const v1::Tensor out = box.Run("pack_query", settings).at("q_out");
  if (box.options().wild) return;

  EXPECT_EQ(out.dtype(), fp8 ? kFp8 : kBf16);
  const auto row = [&](int64_t t, int64_t i) {
    const Reals tail = rope_width ? Slice(rope, i, 64) : Reals(width - 512);
    return Times(Joined(Slice(nope, i, 512), rotates ? Rope(tail, b.AnglesOf(t), 0) : tail),
                 fp8 ? 1 / 0.3 : 1);
  };
  ExpectNear(box.Decode(out), Heads(b.tokens, heads, padded, width, row),
             rotates ? kBf16Step : 1e-6);
}

// The random choices that index queries and keys share.
struct Indexer {
  Indexer(Sandbox& box, const Batch& b)
      : b(b),
        fp8(box.Between(0, 2) > 0),
        hadamard(box.Coin()),
        rotation(static_cast<v1::Rotation>(box.Between(0, 3))) {
    view = box.AddView(
        fp8 ? PAGE_FORMAT_INDEX_FP8 : PAGE_FORMAT_INDEX_MXFP4, b.page_rows, b.pages,
        absl::StrCat("hadamard: ", int{hadamard},
                     fp8 && box.UsualOr({false, true}) ? " scale_rule: SCALE_RULE_LINEAR" : ""));
  }

  Settings With(Settings settings) const {
    settings.insert(settings.end(), {{"view", view}, {"rotation", int{rotation}}});
    if (rotation != v1::ROTATION_UNSPECIFIED) b.AddRope(settings);
    return settings;
  }
  Reals Formula(Reals x, int64_t t) const {
    if (rotation != v1::ROTATION_UNSPECIFIED) {
      x = Rope(x, b.AnglesOf(t), rotation == v1::ROTATION_LAST_ADJACENT ? 64 : 0,
               rotation == v1::ROTATION_FIRST_SPLIT);
    }
    return hadamard ? Hadamard(x) : x;
  }

  const Batch& b;
  bool fp8, hadamard;
  v1::Rotation rotation;
  v1::ViewRef view;
};

void IndexQuery(Sandbox& box) {
  const Batch b(box, box.OneOf({280, 550}));
  const Indexer indexer(box, b);
  const int heads = box.options().large ? 31 : box.OneOf({box.Between(1, 18), 64});
  const Reals q = box.Normals(b.tokens * heads * 128), w = box.Normals(b.tokens * heads);
  Outputs out = box.Run(
      "index_query",
      indexer.With({{"q", box.Floats(kBf16, {b.tokens, heads, 128}, q)},
                    {"weights", box.Floats(box.OneOf({kBf16, kFp32}), {b.tokens, heads}, w)},
                    {"scale_rule", box.OneOf({"SCALE_RULE_POW2_TINY", "0"})}}));
  if (box.options().wild) return;

  const Bytes values = box.Raw(out["values_out"]),
              scales = indexer.fp8 ? Bytes{} : box.Raw(out["scales_out"]);
  const Reals weights = box.Decode(out["weights_out"]).values;
  for (size_t row = 0; row < w.size(); row += box.options().large ? 97 : 1) {
    const double scale = weights[row] / (w[row] / std::sqrt(128.0 * heads));
    Decoded got;
    for (int i = 0; indexer.fp8 && i < 128; ++i) got.Add(kFp8, values[row * 128 + i], scale);
    if (!indexer.fp8) got.AddMxfp4(&values[row * 64], &scales[row * 4]);
    EXPECT_NEAR(std::log2(scale), indexer.fp8 ? std::round(std::log2(scale)) : 0, 1e-6);
    ExpectNear(got, indexer.Formula(Slice(q, row, 128), row / heads), 3 * kBf16Step);
  }
}

void IndexKeyInsert(Sandbox& box, bool normalizes) {
  const Batch b(box, 1030);
  const Indexer indexer(box, b);
  const Reals k = box.Normals(b.tokens * 128), weight = box.Normals(128), bias = box.Normals(128);
  Settings settings = {
      {"k", box.Floats(kBf16, {b.tokens, 128}, k)}, {"slots", b.slots}, {"eps", kRowEps}};
  if (normalizes) {
    settings.insert(settings.end(),
                    {{"norm_weight", box.Floats(kFp32, {128}, weight)},
                     {"norm_bias", box.Floats(box.UsualOr({kFp32, kBf16}), {128}, bias)}});
  }
  box.Run("index_key_insert", indexer.With(settings));
  if (box.options().wild) return;

  const auto row = [&](int64_t t) {
    return indexer.Formula(
        normalizes ? LayerNorm(Slice(k, t, 128), kRowEps, weight, bias) : Slice(k, t, 128), t);
  };
  b.ExpectRows(box, indexer.view, row, 6 * kBf16Step);
}

void LatentKeyInsert(Sandbox& box) {
  const Batch b(box, 1030);
  const int ratio = box.Between(1, 2);
  const v1::ViewRef view = box.AddView(
      box.UsualOr({PAGE_FORMAT_INDEX_FP8, PAGE_FORMAT_INDEX_FP8_PACKED, PAGE_FORMAT_INDEX_MXFP4}),
      b.page_rows, b.pages);
  Reals k = box.Normals(b.tokens * 128);
  for (double& x : k) x = std::abs(x);  // A LayerNorm would take this mean off.
  const Reals weight = box.Normals(128);
  Settings settings = {{"k", box.Floats(kBf16, {b.tokens, 128}, k)},
                       {"slots", b.slots},
                       {"view", view},
                       {"rms_norm", 1},
                       {"norm_weight", box.Floats(kFp32, {128}, weight)},
                       {"eps", kRowEps},
                       {"rotation", "ROTATION_LAST_ADJACENT"},
                       {"ratio", ratio}};
  b.AddRope(settings);
  box.Run("index_key_insert", settings);
  if (box.options().wild) return;

  const auto row = [&](int64_t t) {
    return Rope(RmsNorm(Slice(k, t, 128), kRowEps, weight),
                Slice(b.angles, b.position[t] / ratio * ratio, 64), 64);
  };
  b.ExpectRows(box, view, row, 6 * kBf16Step);
}

using RowsTest = DeviceTest;
ON_BOTH_DEVICES(RowsTest);

TEST_P(RowsTest, V4QueryAndInsert) {
  RunScenario([](Sandbox& box) { WindowInsert(box, false); }, kRounding, 12);
}
TEST_P(RowsTest, AQueryWithoutKvCountsNoFaultOfItsPadding) {
  Sandbox box(GetParam());
  box.Run("qnorm_rope_kv_insert", {{"q", box.Poisoned(kBf16, {3, 1, 512})},
                                   {"eps", kRowEps},
                                   {"valid", box.Integers(kInt64, {-1, 0})}});
  EXPECT_EQ(box.faults(), (Faults{{"non_finite", 1}}));
}
TEST_P(RowsTest, V41QueryAndInsert) {
  RunScenario([](Sandbox& box) { WindowInsert(box, true); }, kRounding);
}
TEST_P(RowsTest, AQueryThatOnlyTurnsInPlaceReadsItsTailsAndIsZerosAtABadPosition) {
  constexpr int kHeads = 5, kToken = 2 * kHeads * 512;
  Sandbox box(GetParam());
  const v1::Tensor q = box.Floats(kBf16, {2, kHeads, 512}, box.Normals(2 * kHeads * 512));
  for (const int value : {447, 512 + 448})
    std::ranges::copy(Bytes{0xC0, 0x7F}, &box.Memory(q.region())[q.offset() + 2 * value]);
  box.Run("qnorm_rope_kv_insert", {{"q", q},
                                   {"q_out", q},
                                   {"skip_q_norm", 1},
                                   {"positions", box.Integers(kInt64, {3, 4})},
                                   {"rope_table", box.RopeTable(4)}});
  const Bytes out = box.Raw(q);
  EXPECT_EQ(Bytes(out.begin() + kToken, out.end()), Bytes(kToken));
  EXPECT_EQ(box.faults(), (Faults{{"non_finite", 1}, {"position", 1}}));
}
TEST_P(RowsTest, MlaInsert) {
  RunScenario([](Sandbox& box) { MlaInsert(box, false); }, kExact, 12);
}
TEST_P(RowsTest, MlaInsertWithNorm) {
  RunScenario([](Sandbox& box) { MlaInsert(box, true); }, kRounding);
}
TEST_P(RowsTest, PackQuery) { RunScenario(PackQuery, kExact, 12); }
TEST_P(RowsTest, PackingKeepsTheBitsOfNansAndCountsEachOfTheirRowsOnce) {
  Sandbox box(GetParam());
  const v1::Tensor nope = box.Floats(kBf16, {1, 4, 512}, box.Normals(4 * 512)),
                   rope = box.Floats(kBf16, {1, 4, 64}, box.Normals(4 * 64));
  const auto spoil = [&](const v1::Tensor& tensor, int value) {
    std::ranges::copy(Bytes{0xA5, 0xFF}, &box.Memory(tensor.region())[tensor.offset() + 2 * value]);
  };
  spoil(nope, 0);
  spoil(rope, 63);
  spoil(nope, 512 + 511);
  spoil(rope, 3 * 64 + 1);
  const Bytes out =
      box.Raw(box.Run("pack_query", {{"q_nope", nope}, {"q_rope", rope}}).at("q_out"));
  Bytes want;
  for (int head = 0; head < 4; ++head) {
    std::copy_n(box.Raw(nope).begin() + head * 1024, 1024, std::back_inserter(want));
    std::copy_n(box.Raw(rope).begin() + head * 128, 128, std::back_inserter(want));
  }
  EXPECT_EQ(out, want);
  EXPECT_EQ(box.faults(), (Faults{{"non_finite", 3}}));
}
TEST_P(RowsTest, IndexQuery) { RunScenario(IndexQuery, kExact, 16); }
// The GPU has kernels for few, some and many heads, and for each format.
TEST_P(RowsTest, AnIndexQueryHasTheSameBytesInABatchOfAnySize) {
  constexpr int kHeads = 31, kFew = 3;
  const int many = GetParam() == "cuda" ? 550 : 5;
  for (const auto format : {PAGE_FORMAT_INDEX_FP8, PAGE_FORMAT_INDEX_MXFP4}) {
    for (int choice = 0; choice < 8; ++choice) {
      const int hadamard = choice % 2, rotation = choice / 2;
      SCOPED_TRACE(
          absl::StrCat("format ", format, ", hadamard ", hadamard, ", rotation ", rotation));
      Sandbox box(GetParam());
      const Reals q = box.Normals(many * kHeads * 128), weights = box.Normals(many * kHeads);
      const Ints positions = box.Draw(many, 0, 49);
      const v1::Tensor table = box.RopeTable(50);
      const v1::ViewRef view = box.AddView(format, 1, 1, absl::StrCat("hadamard: ", hadamard));
      const auto first_tokens = [&](int tokens) {
        Settings settings = {
            {"q", box.Floats(kBf16, {tokens, kHeads, 128}, Slice(q, 0, tokens * kHeads * 128))},
            {"weights", box.Floats(kBf16, {tokens, kHeads}, Slice(weights, 0, tokens * kHeads))},
            {"view", view},
            {"rotation", rotation}};
        if (rotation != v1::ROTATION_UNSPECIFIED) {
          settings.emplace_back("rope_table", table);
          settings.emplace_back(
              "positions", box.Integers(kInt64, {positions.begin(), positions.begin() + tokens}));
        }
        std::map<std::string, Bytes> results;
        for (const auto& [name, tensor] : box.Run("index_query", settings)) {
          Bytes& bytes = results[name] = box.Raw(tensor);
          bytes.resize(bytes.size() / tokens * kFew);
        }
        return results;
      };
      const auto want = first_tokens(kFew);
      ASSERT_GE(want.size(), 2);
      EXPECT_EQ(first_tokens(std::min(40, many)), want);
      EXPECT_EQ(first_tokens(many), want);
    }
  }
}
TEST_P(RowsTest, IndexKeyInsert) {
  RunScenario([](Sandbox& box) { IndexKeyInsert(box, false); }, kExact, 16);
}
TEST_P(RowsTest, V41IndexKeyInsert) { RunScenario(LatentKeyInsert, kRounding); }
TEST_P(RowsTest, IndexKeyInsertWithNorm) {
  RunScenario([](Sandbox& box) { IndexKeyInsert(box, true); }, kRounding);
}

}  // namespace
}  // namespace attnprep::tests
