// Masking attention's results for tokens that had no index.
#include "tests/ops/sandbox.h"

namespace attnprep::tests {
namespace {

using testing::ElementsAre;

using MaskTest = DeviceTest;
ON_BOTH_DEVICES(MaskTest);

TEST_P(MaskTest, AnyNumberOfRowsIsMasked) {
  for (const auto& [tokens, heads] : {std::pair(5, 70), {40, 9}, {300, 2}, {2100, 1}}) {
    Sandbox box(GetParam(), 1, {.strided = true});
    const Ints lengths = box.Draw(tokens, 0, 2);
    const v1::Tensor lse = box.Floats(kFp32, {tokens, heads}, Reals(tokens * heads, 1));
    const v1::Tensor attention =
        box.Floats(kBf16, {tokens, heads, 16}, Reals(tokens * heads * 16, 1));
    box.Run("mask_empty_rows", {{"lengths", box.Integers(kInt32, lengths)},
                                {"lse_out", lse},
                                {"attention_out", attention}});
    Reals want_lse, want_attention;
    for (const int64_t length : lengths) {
      want_lse.insert(want_lse.end(), heads, length ? 1 : -INFINITY);
      want_attention.insert(want_attention.end(), heads * 16, length ? 1 : 0);
    }
    EXPECT_EQ(box.Decode(lse).values, want_lse);
    EXPECT_EQ(box.Decode(attention).values, want_attention);
  }
}

TEST_P(MaskTest, EmptyRowsAreMasked) {
  Sandbox box(GetParam(), 1, {.strided = true});
  const v1::Tensor lse = box.Floats(kFp32, {2, 2}, {1, 2, INFINITY, NAN});
  const v1::Tensor attention =
      box.Floats(kBf16, {2, 2, 512}, Joined(Reals(1024, 1), Reals(1024, NAN)));
  box.Run(
      "mask_empty_rows",
      {{"lengths", box.Integers(kInt32, {3, 0})}, {"lse_out", lse}, {"attention_out", attention}});
  EXPECT_THAT(box.Decode(lse).values, ElementsAre(1, 2, -INFINITY, -INFINITY));
  EXPECT_EQ(box.Decode(attention).values, Joined(Reals(1024, 1), Reals(1024, 0)));
}

}  // namespace
}  // namespace attnprep::tests
