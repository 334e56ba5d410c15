// Attention's output for V4's projection: worked bytes, then random shapes against the formula.
#include <algorithm>
#include <cmath>

#include "tests/ops/sandbox.h"

namespace attnprep::tests {
namespace {

using testing::Each;
using testing::ElementsAre;

using UnrotateTest = DeviceTest;
ON_BOTH_DEVICES(UnrotateTest);

TEST_P(UnrotateTest, AWorkedExample) {
  Sandbox box(GetParam());
  Reals head(512);
  head[0] = 448;
  head[128] = 1;
  head[448] = 3;  // A quarter turn back takes (3, 0) to (0, -3).
  const Outputs out =
      box.Run("unrotate_output",
              {{"attention", box.Floats(kBf16, {1, 1, 512}, head)},
               {"positions", box.Integers(kInt64, {0})},
               {"rope_table", box.Floats(kFp32, {1, 64}, Joined(Reals(32, 0), Reals(32, 1)))},
               {"group_heads", 1},
               {"packed_scales", 1}});
  // 1, 2^-8, 2^-42 for the zeros, and 2^-7.
  EXPECT_THAT(box.Integers(out.at("scales_out")), ElementsAre(0x78'55'77'7F, 0, 0, 0));
  Reals want(512);
  want[0] = 448;
  want[128] = 256;
  want[449] = -384;
  EXPECT_EQ(box.Decode(out.at("values_out")).values, want);
}

void Unrotate(Sandbox& box, int scale_group, bool packed) {
  // The GPU's warps take one head, two from 513 heads on, and four from 257 tokens on.
  const bool large = box.options().large, usual = box.options().usual;
  const int64_t tokens = large ? (usual ? 66 : 257) + box.Between(0, 3) : box.Between(1, 6);
  const int64_t groups = box.Between(1, 2);
  const int64_t each = large ? (usual ? 8 : 3) : box.OneOf({1, 3, 8});
  const int64_t heads = groups * each, width = each * 512, padded = (tokens + 3) / 4 * 4;
  const Ints position = box.Draw(tokens, 0, 49);
  const v1::Tensor table = box.RopeTable(50, box.UsualOr({kFp32, kBf16}));
  const Reals attention = box.Normals(tokens * heads * 512);
  const v1::Tensor values = box.Poisoned(scale_group ? kFp8 : kBf16, {groups, tokens, width});
  Settings settings = {{"attention", box.Floats(kBf16, {tokens, heads, 512}, attention)},
                       {"positions", box.Integers(kInt64, position)},
                       {"rope_table", table},
                       {"group_heads", each},
                       {"scale_group", scale_group},
                       {"packed_scales", int{packed}},
                       {"bf16", int{scale_group == 0}},
                       {"values_out", values}};
  const int64_t parts = scale_group ? width / scale_group : 0;
  const v1::Tensor scales =
      box.Poisoned(packed ? kInt32 : kFp32, {groups, packed ? parts / 4 : parts, padded});
  if (scale_group) settings.emplace_back("scales_out", scales);
  box.Run("unrotate_output", settings);
  if (box.options().wild) return;

  Reals angles = box.Decode(table).values, want;
  for (size_t i = 0; i < angles.size(); ++i) angles[i] *= i % 64 < 32 ? 1 : -1;
  for (int64_t i = 0; i < tokens * heads; ++i) {
    const int64_t t = i / each % tokens, head = i / each / tokens * each + i % each;
    const Reals row =
        Rope(Slice(attention, t * heads + head, 512), Slice(angles, position[t], 64), 448);
    want.insert(want.end(), row.begin(), row.end());
  }
  const Bytes bytes = box.Raw(scales);
  const Reals stored = packed ? Reals() : box.Decode(scales).values;
  for (int64_t i = 0; i < groups * parts * padded; ++i) {
    const int64_t k = i / padded, t = i % padded;
    const int byte = packed ? bytes[(k / 4 * padded + t) * 4 + k % 4] : 0;
    const double scale = !packed ? stored[i] : byte == 0 ? 0 : std::exp2(byte - 127);
    if (t >= tokens) {
      ASSERT_EQ(scale, 0);
      continue;
    }
    const std::span group(&want[(k / parts * tokens + t) * width + k % parts * scale_group],
                          scale_group);
    double amax = 0;
    for (double& x : group) amax = std::max(amax, std::abs(x /= scale));
    ASSERT_EQ(scale, std::exp2(std::round(std::log2(scale))));
    ASSERT_TRUE(amax > 223.999 && amax < 448.001) << amax;
  }
  ExpectNear(box.Decode(values), want);
}

TEST_P(UnrotateTest, Fp32Scales) {
  RunScenario([](Sandbox& box) { Unrotate(box, box.UsualOr({128, 32}), false); }, kExact, 4);
}
TEST_P(UnrotateTest, PackedScales) {
  RunScenario([](Sandbox& box) { Unrotate(box, box.OneOf({128, 32}), true); }, kExact, 4);
}
TEST_P(UnrotateTest, Bf16) {
  RunScenario([](Sandbox& box) { Unrotate(box, 0, false); }, kExact, 4);
}

TEST_P(UnrotateTest, BadPositionsAndValuesAreCountedButNotInPadding) {
  Sandbox box(GetParam());
  const Outputs out = box.Run(
      "unrotate_output", {{"attention", box.Floats(kBf16, {4, 8, 512}, Reals(4 * 8 * 512, NAN))},
                          {"positions", box.Integers(kInt64, {5, 5, 0, 0})},
                          {"valid", box.Integers(kBool, {1, 0, 1, 0})},
                          {"rope_table", box.RopeTable(5)}});
  EXPECT_THAT(Slice(box.Decode(out.at("values_out")).values, 0, 2 * 8 * 512), Each(0));
  EXPECT_EQ(box.faults(), (Faults{{"position", 1}, {"non_finite", 8}}));
}

}  // namespace
}  // namespace attnprep::tests
