// The norm before the query projections, as FP8 products take it.
#include <algorithm>
#include <cmath>

#include "tests/ops/sandbox.h"

namespace attnprep::tests {
namespace {

using NormTest = DeviceTest;
ON_BOTH_DEVICES(NormTest);

TEST_P(NormTest, AWorkedExampleOfMxfp8) {
  Sandbox box(GetParam());
  Reals weight(128, 1);  // Rows of ones have a norm of 1.
  weight[32] = 448;
  const Outputs out = box.Run("rms_norm", {{"x", box.Floats(kBf16, {34, 128}, Reals(34 * 128, 1))},
                                           {"weight", box.Floats(kBf16, {128}, weight)},
                                           {"eps", 1e-20},
                                           {"scale_layout", v1::SCALE_LAYOUT_MXFP8}});
  const Bytes scales = box.Raw(out.at("scales_out"));
  ASSERT_EQ(scales.size(), 512);
  // Tokens 1, 33, 65 and 97 have 2^-8, 1, 2^-8 and 2^-8, or are padding.
  EXPECT_EQ(Bytes(&scales[16], &scales[32]),
            (Bytes{119, 127, 119, 119, 119, 127, 119, 119, 0, 0, 0, 0, 0, 0, 0, 0}));
  const Reals values = box.Decode(out.at("out")).values;
  EXPECT_THAT(Reals(&values[31], &values[34]), testing::ElementsAre(256, 448, 1));
}

void Quantize(Sandbox& box, v1::ScaleLayout layout) {
  const int64_t tokens = box.options().large ? 130 : box.Between(1, 6);
  const int64_t width = box.OneOf({128, 1280, 2048});
  const Reals x = box.Normals(tokens * width), weight = box.Normals(width);
  const Outputs out = box.Run("rms_norm", {{"x", box.Floats(kBf16, {tokens, width}, x)},
                                           {"weight", box.Floats(kBf16, {width}, weight)},
                                           {"eps", 1e-6},
                                           {"scale_layout", layout}});
  const Bytes bytes = box.Raw(out.at("scales_out"));
  const int64_t group = layout == v1::SCALE_LAYOUT_MXFP8 ? 32 : 128, padded = (tokens + 3) / 4 * 4;
  Bytes unused = bytes;
  const auto take_scale = [&](int64_t t, int64_t g) {
    int64_t at = (t / 128 * (width / 128) + g / 4) * 512 + t % 32 * 16 + t % 128 / 32 * 4 + g % 4;
    if (layout == v1::SCALE_LAYOUT_PACKED) at = (g / 4 * padded + t) * 4 + g % 4;
    if (layout != v1::SCALE_LAYOUT_FP32) return std::exp2(std::exchange(unused[at], 0) - 127);
    return double{std::exchange(reinterpret_cast<float*>(unused.data())[g * padded + t], 0)};
  };
  Reals want;
  for (int64_t t = 0; t < tokens; ++t) {
    Reals row = RmsNorm(Slice(x, t, width), 1e-6, weight);
    for (int64_t g = 0; g < width / group; ++g) {
      const double scale = take_scale(t, g);
      double amax = 0;
      for (double& y : std::span(&row[g * group], group))
        amax = std::max(amax, std::abs(y /= scale));
      ASSERT_TRUE(amax > 223 && amax < 450) << amax;
    }
    want = Joined(std::move(want), row);
  }
  ExpectNear(box.Decode(out.at("out")), want, 0.004);
  EXPECT_THAT(unused, testing::Each(0));
}

TEST_P(NormTest, Fp8FollowsItsFormulaInEachLayout) {
  for (const auto layout : {v1::SCALE_LAYOUT_FP32, v1::SCALE_LAYOUT_PACKED, v1::SCALE_LAYOUT_MXFP8})
    RunScenario([&](Sandbox& box) { Quantize(box, layout); }, kRounding, 3);
}

// V4's first stage, with the KV's norm apart or in its insert.
TEST_P(NormTest, ItSharesALaunchWithAnotherNormOrWithV4sInsert) {
  const auto scenario = [](Sandbox& box) {
    const int64_t tokens = box.Between(1, 5);
    const Reals q = box.Normals(tokens * 1024), kv = box.Normals(tokens * 512);
    const Reals q_weight = box.Normals(1024), kv_weight = box.Normals(512);
    const v1::Tensor q_out = box.Poisoned(kBf16, {tokens, 1024});
    const v1::Tensor kv_in = box.Floats(kBf16, {tokens, 512}, kv);
    const v1::Tensor weight = box.Floats(kBf16, {512}, kv_weight);
    const v1::ViewRef view = box.AddView(PAGE_FORMAT_KV584, 64, 1);
    const v1::Operation norm = MakeOp("rms_norm", {{"x", box.Floats(kBf16, {tokens, 1024}, q)},
                                                   {"weight", box.Floats(kBf16, {1024}, q_weight)},
                                                   {"eps", 1e-6},
                                                   {"out", q_out}});
    const Ints slots = box.Distinct(tokens, 64);
    const v1::Tensor kv_out = box.Poisoned(kBf16, {tokens, 512});
    const bool inserts = box.Coin();
    box.Run({norm,
             inserts ? MakeOp("qnorm_rope_kv_insert", {{"kv", kv_in},
                                                       {"kv_norm_weight", weight},
                                                       {"eps", 1e-6},
                                                       {"slots", box.Integers(kInt64, slots)},
                                                       {"view", view}})
                     : MakeOp("rms_norm",
                              {{"x", kv_in}, {"weight", weight}, {"eps", 1e-6}, {"out", kv_out}})});
    if (box.options().wild) return;
    Reals want_q, want_kv;
    for (int64_t t = 0; t < tokens; ++t) {
      want_q = Joined(std::move(want_q), RmsNorm(Slice(q, t, 1024), 1e-6, q_weight));
      want_kv = Joined(std::move(want_kv), RmsNorm(Slice(kv, t, 512), 1e-6, kv_weight));
      if (inserts) ExpectNear(box.Decode(view, slots[t]), Slice(want_kv, t, 512), 0.004);
    }
    ExpectNear(box.Decode(q_out), want_q);
    if (!inserts) ExpectNear(box.Decode(kv_out), want_kv);
  };
  RunScenario(scenario, kRounding, 6);
}

}  // namespace
}  // namespace attnprep::tests
