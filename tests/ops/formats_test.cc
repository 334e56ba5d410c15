// Exact bytes: roundings, scale rules, addresses and RoPE tables, from worked examples.
#include <cstring>

#include "tests/ops/sandbox.h"

namespace attnprep::tests {
namespace {

using testing::Each;
using testing::ElementsAre;

class FormatsTest : public DeviceTest {
 protected:
  // The bytes that one row, `start` and then zeros, gets in a view.
  Bytes Stored(v1::PageFormat format, Reals start, const std::string& view_fields = "") {
    Sandbox box(GetParam());
    const v1::ViewRef view = box.AddView(format, 1, 1, view_fields);
    const int width = std::min(box.Geometry(view).width(), 512u);
    start.resize(width);
    const bool window = format == PAGE_FORMAT_KV584 || format == PAGE_FORMAT_KV528;
    const auto [kind, field] = window ? std::pair("qnorm_rope_kv_insert", "kv")
                               : format == PAGE_FORMAT_KV656 ? std::pair("mla_insert", "latent")
                                                             : std::pair("index_key_insert", "k");
    box.Run(kind, {{field, box.Floats(kBf16, {1, width}, start)},
                   {"slots", box.Integers(kInt64, {0})},
                   {"view", view}});
    return box.Raw(view, 0);
  }

  // Stores every bf16 value up to `largest` in magnitude, in groups whose scale that makes 1.
  void ExpectEveryValueRounds(v1::PageFormat format, double largest, size_t group,
                              const std::function<double(double)>& nearest) {
    Reals values;
    for (uint32_t code = 0; code < 0x10000; ++code) {
      if (values.size() % group == 0) values.push_back(largest);
      if (std::abs(ValueOf(kBf16, code)) <= largest) values.push_back(ValueOf(kBf16, code));
    }
    const int64_t rows = values.size() / 128 + 1;
    values.resize(rows * 128, largest);
    Sandbox box(GetParam());
    const v1::ViewRef view = box.AddView(format, 1, rows);
    const Ints slots = box.Distinct(rows, rows);
    box.Run("index_key_insert", {{"k", box.Floats(kBf16, {rows, 128}, values)},
                                 {"slots", box.Integers(kInt64, slots)},
                                 {"view", view}});
    for (int64_t row = 0; row < rows; ++row) {
      const Reals got = box.Decode(view, slots[row]).values;
      for (int i = 0; i < 128; ++i) {
        const double x = values[row * 128 + i];
        ASSERT_TRUE(got[i] == nearest(x) && std::signbit(got[i]) == std::signbit(x))
            << x << " gave " << got[i];
      }
    }
  }
};
ON_BOTH_DEVICES(FormatsTest);

float FloatAt(const Bytes& bytes, int at) {
  float value;
  std::memcpy(&value, &bytes[at], sizeof value);
  return value;
}

TEST_P(FormatsTest, Kv584MatchesTheWorkedExample) {
  Reals row = {1, -0.5, 0.30078125};
  row.resize(449);
  row[64] = 336;  // Between 224 and 448, so its scale is 1.
  row[448] = 1.5;
  const Bytes bytes = Stored(PAGE_FORMAT_KV584, row);
  EXPECT_THAT(std::span(bytes).first(4), ElementsAre(0x78, 0xF0, 0x6A, 0));
  EXPECT_EQ(bytes[64], 0x7A);  // 336 is halfway from 320 to 352.
  EXPECT_THAT(std::span(bytes).subspan(448, 2), ElementsAre(0xC0, 0x3F));
  EXPECT_THAT(std::span(bytes).last(8), ElementsAre(119, 127, 105, 105, 105, 105, 105, 0));
}

TEST_P(FormatsTest, Kv528QuantizesItsRotaryPartToo) {
  Reals row = {1, -0.5, 0.30078125};
  row.resize(481);
  row[480] = 336;
  const Bytes bytes = Stored(PAGE_FORMAT_KV528, row);
  EXPECT_THAT(std::span(bytes).first(4), ElementsAre(0x78, 0xF0, 0x6A, 0));
  EXPECT_EQ(bytes[480], 0x7A);
  EXPECT_THAT(std::span(bytes).subspan(512, 2), ElementsAre(119, 105));
  EXPECT_EQ(bytes[527], 127);
}

TEST_P(FormatsTest, APackedIndexScaleIsItsByteFourTimes) {
  const Bytes plain = Stored(PAGE_FORMAT_INDEX_FP8, {1, -0.5});
  const Bytes packed = Stored(PAGE_FORMAT_INDEX_FP8_PACKED, {1, -0.5});
  EXPECT_THAT(std::span(plain).last(4), ElementsAre(0, 0, 0x80, 0x3B));
  EXPECT_THAT(std::span(packed).last(4), Each(0x77));
  EXPECT_TRUE(std::equal(plain.begin(), plain.begin() + 128, packed.begin()));
}

TEST_P(FormatsTest, Mxfp4MatchesTheWorkedExample) {
  const Bytes bytes = Stored(PAGE_FORMAT_INDEX_MXFP4, {0.75, -2.5, 6});
  EXPECT_THAT(std::span(bytes).first(2), ElementsAre(0xC2, 0x07));
  EXPECT_THAT(std::span(bytes).last(4), ElementsAre(127, 1, 1, 1));
}

TEST_P(FormatsTest, EachScaleRuleHasItsFloorAndItsStep) {
  const auto scale = [&](const char* rule, double amax) {
    return FloatAt(
        Stored(PAGE_FORMAT_INDEX_FP8, {-amax}, absl::StrCat("scale_rule: SCALE_RULE_", rule)), 128);
  };
  EXPECT_EQ(scale("POW2_AMAX", 0), 0x1p-22f);
  EXPECT_EQ(scale("POW2_SCALE", 0), 0x1p-13f);
  EXPECT_EQ(scale("POW2_TINY", 0), 0x1p-42f);
  EXPECT_EQ(scale("LINEAR", 0), 1e-4f / 448);
  EXPECT_EQ(scale("LINEAR_MIN", 0), 0x1p-126f);
  EXPECT_EQ(scale("POW2_AMAX", 448), 1);
  EXPECT_EQ(scale("POW2_AMAX", 450), 2);
  EXPECT_EQ(scale("LINEAR", 336), 0.75f);
}

TEST_P(FormatsTest, Kv656WithoutARotaryPartEndsInZeros) {
  const Bytes bytes = Stored(PAGE_FORMAT_KV656, {336});
  EXPECT_EQ(FloatAt(bytes, 512), 1);
  EXPECT_EQ(FloatAt(bytes, 516), 0x1p-13f);
  EXPECT_THAT(std::span(bytes).subspan(528), Each(0));
}

TEST_P(FormatsTest, EveryValueRoundsToTheNearestE4m3) {
  ExpectEveryValueRounds(PAGE_FORMAT_INDEX_FP8, 448, 128,
                         [](double x) { return ValueOf(kFp8, CodeOf(kFp8, x)); });
}

TEST_P(FormatsTest, EveryValueRoundsToTheNearestE2m1) {
  ExpectEveryValueRounds(PAGE_FORMAT_INDEX_MXFP4, 6, 32, [](double x) {
    int best = 0;
    for (int code = 1; code < 8; ++code) {
      const double midpoint = (ValueOfE2m1(code - 1) + ValueOfE2m1(code)) / 2;
      if (std::abs(x) > midpoint || (std::abs(x) == midpoint && code % 2 == 0)) best = code;
    }
    return std::copysign(ValueOfE2m1(best), x);
  });
}

TEST_P(FormatsTest, Mxfp4KeepsTheSmallestAndLargestMagnitudes) {
  EXPECT_THAT(
      std::span<const uint8_t>(Stored(PAGE_FORMAT_INDEX_MXFP4, {0x1p-126, 0x1p-127})).first(1),
      ElementsAre(0x12));
  const Bytes large = Stored(PAGE_FORMAT_INDEX_MXFP4, {0x1.fep127, 0x1p126});
  EXPECT_EQ(large[0], 0x26);
  EXPECT_EQ(large[64], 253);
}

TEST_P(FormatsTest, APagePast2GiBIsWrittenAndRead) {
  Sandbox box(GetParam());
  constexpr uint64_t kStride = (1 << 30) + 576;
  const v1::ViewRef view =
      box.AddView(PAGE_FORMAT_KV584, 2, 3, absl::StrCat("page_stride: ", kStride));
  const Reals kv = Rounded(box.Normals(512), kFp8);
  const Outputs out =
      box.Run({MakeOp("qnorm_rope_kv_insert", {{"kv", box.Floats(kBf16, {1, 512}, kv)},
                                               {"slots", box.Integers(kInt64, {5})},
                                               {"view", view}}),
               MakeOp("gather_padded", {{"view", view},
                                        {"block_table.table", box.Integers(kInt32, {2}, {1, 1})},
                                        {"seq_lens", box.Integers(kInt32, {2})},
                                        {"gather_lens", box.Integers(kInt32, {1})},
                                        {"out_rows", 1}})});
  EXPECT_EQ(box.Decode(view, 5).values, kv);
  EXPECT_EQ(box.Decode(out.at("out")).values, kv);
  for (const int64_t other : {0, 1, 2, 3, 4}) EXPECT_THAT(box.Raw(view, other), Each(0));
}

TEST_P(FormatsTest, RopeTablesHaveThePublishedFrequencies) {
  const auto expect = [&](const Settings& spec, const std::map<int, double>& frequencies) {
    Sandbox box(GetParam());
    Settings settings = spec;
    settings.emplace_back("spec.max_positions", 1001);
    const Reals table = box.Decode(box.Run("build_rope_table", settings).at("table_out")).values;
    for (const auto& [i, frequency] : frequencies) {
      EXPECT_NEAR(std::atan2(table[64 + 32 + i], table[64 + i]) / frequency, 1, 1e-6) << i;
      EXPECT_NEAR(table[64000 + i], std::cos(1000 * frequency), 1e-4) << i;
      EXPECT_NEAR(table[64000 + 32 + i], std::sin(1000 * frequency), 1e-4) << i;
    }
  };
  expect({{"spec.base", 10000}}, {{0, 1}, {8, 0.1}, {16, 0.01}});
  expect({{"spec.base", 160000},
          {"spec.yarn.factor", 16},
          {"spec.yarn.original_max_positions", 65536}},
         {{1, 6.8765602e-1}, {20, 2.9697778e-4}, {31, 5.6805290e-7}});
  expect(
      {{"spec.base", 10000}, {"spec.yarn.factor", 40}, {"spec.yarn.original_max_positions", 4096}},
      {{1, 7.4989421e-1}, {20, 7.9056942e-4}, {31, 3.3338036e-6}});
}

}  // namespace
}  // namespace attnprep::tests
