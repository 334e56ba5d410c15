// The full keys of dense MLA's prefill.
#include "tests/ops/sandbox.h"

namespace attnprep::tests {
namespace {

using ConcatKeysTest = DeviceTest;
ON_BOTH_DEVICES(ConcatKeysTest);

void ConcatRandomKeys(Sandbox& box) {
  const int64_t rows = box.options().large ? 300 : box.Between(1, 9);
  const int64_t heads = box.OneOf({1, 3, 8}), width = box.UsualOr({128, 192, 8});
  const Reals own = box.Normals(rows * heads * width), shared = box.Normals(rows * 64);
  const v1::Tensor keys = box.Poisoned(kBf16, {rows, heads, width + 64});
  box.Run("concat_keys", {{"k_nope", box.Floats(kBf16, {rows, heads, width}, own)},
                          {"k_rope", box.Floats(kBf16, {rows, 64}, shared)},
                          {"k_out", keys}});
  Reals want;
  for (int64_t i = 0; i < rows * heads; ++i) {
    const Reals key = Joined(Slice(own, i, width), Slice(shared, i / heads, 64));
    want.insert(want.end(), key.begin(), key.end());
  }
  EXPECT_EQ(box.Decode(keys).values, want);
}

TEST_P(ConcatKeysTest, EachHeadGetsItsRowsRotaryKey) { RunScenario(ConcatRandomKeys, kExact); }

TEST_P(ConcatKeysTest, RefusesAWidthThatIsNotWholeVectors) {
  Sandbox box(GetParam());
  const auto result =
      box.TryRun({MakeOp("concat_keys", {{"k_nope", box.Poisoned(kBf16, {1, 1, 12})},
                                         {"k_rope", box.Poisoned(kBf16, {1, 64})}})});
  EXPECT_THAT(result.status().message(), testing::HasSubstr("k_nope has 12 columns"));
}

}  // namespace
}  // namespace attnprep::tests
