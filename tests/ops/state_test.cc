// A compressor's row is right, or else it is counted and not written.
#include "tests/ops/compressor.h"

namespace attnprep::tests {
namespace {

using testing::ElementsAre;
using testing::Key;

class StateTest : public DeviceTest {
 protected:
  // Runs `body` for each compressor, in the GPU's general and specialized kernels.
  void ForEachKind(const std::function<void(Sandbox&, Kind, int ratio)>& body) {
    for (const Kind kind : kKinds) {
      for (const bool usual : {false, true}) {
        SCOPED_TRACE(absl::StrCat("kind ", static_cast<int>(kind), usual ? ", usual" : ""));
        Sandbox box(GetParam(), 1, {.usual = usual});
        body(box, kind, IsRatio128(kind) ? 128 : 4);
      }
    }
  }
};
ON_BOTH_DEVICES(StateTest);

TEST_P(StateTest, ALastTokenRunAgainLeavesItsRowAlone) {
  ForEachKind([&](Sandbox& box, Kind kind, int ratio) {
    // On the GPU that takes the kernels for a prefill.
    const int length = GetParam() == "cuda" ? 640 : 2 * ratio;
    Compressor compressor(box, kind, 1, length);
    compressor.Step({{0, 0, length}});
    const std::vector<Bytes> rows = compressor.Rows(0);
    compressor.Step({{0, length - 1, 1}});
    EXPECT_EQ(compressor.Rows(0), rows);
    EXPECT_THAT(box.faults(), ElementsAre(Key("state")));
  });
}

TEST_P(StateTest, AGroupWhoseStartWasNeverRunIsNotWritten) {
  ForEachKind([](Sandbox& box, Kind kind, int ratio) {
    Compressor compressor(box, kind, 2, 3 * ratio);
    // Online state that went on from nothing is saved once, and must be no good either.
    compressor.Step({{0, 1, 1}, {1, 1, ratio - 1}});
    compressor.Step({{0, 2, 3 * ratio - 2}});
    EXPECT_FALSE(compressor.Written(0, 0));
    EXPECT_FALSE(compressor.Written(1, 0));
    compressor.ExpectFormula(0, 2);
    EXPECT_THAT(box.faults(), ElementsAre(Key("state")));
  });
}

TEST_P(StateTest, AnotherPositionsStateIsNotTaken) {
  ForEachKind([](Sandbox& box, Kind kind, int ratio) {
    Compressor compressor(box, kind, 1, 3 * ratio);
    compressor.Step({{0, 0, ratio - 1}});
    // The pages of the first group come back as those of the second and the third.
    const int pages = kind == Kind::kOnline128 ? ratio : ratio / 4;
    for (const int g : {1, 2})
      std::copy_n(compressor.state_table.begin(), pages,
                  compressor.state_table.begin() + g * pages);
    compressor.Step({{0, 3 * ratio - 1, 1}});
    EXPECT_FALSE(compressor.Written(0, 2));
    EXPECT_THAT(box.faults(), ElementsAre(Key("state")));
  });
}

TEST_P(StateTest, ARejectedDraftsStateIsNotTakenForItsSuccessors) {
  ForEachKind([&](Sandbox& box, Kind kind, int ratio) {
    const int length = GetParam() == "cuda" ? 640 : 3 * ratio;
    Compressor compressor(box, kind, 1, length);
    compressor.Step({{0, 0, ratio - 1, /*rejected=*/ratio - 1}});
    // This saves none of those positions, as their group ends within it.
    compressor.Step({{0, 0, length}});
    compressor.Step({{0, ratio - 1, 1}});
    compressor.ExpectFormula(0);
    EXPECT_THAT(box.faults(), ElementsAre(Key("state")));
  });
}

TEST_P(StateTest, StateThatWasCopiedInIsTaken) {
  ForEachKind([](Sandbox& box, Kind kind, int ratio) {
    Compressor compressor(box, kind, 2, ratio);
    compressor.Step({{0, 0, ratio - 1}, {1, 0, ratio - 1}});
    // The two sequences change places.
    Ints from, to;
    for (int p = 0; p < 2 * ratio; ++p) {
      from.push_back(compressor.StateSlot(p % 2, p / 2));
      to.push_back(compressor.StateSlot(1 - p % 2, p / 2));
    }
    box.Run("move_rows", {{"views", compressor.state},
                          {"sources", box.Integers(kInt64, from)},
                          {"destinations", box.Integers(kInt64, to)}});
    Ints& table = compressor.state_table;
    std::ranges::rotate(table, table.begin() + std::ssize(table) / 2);
    compressor.Step({{0, ratio - 1, 1}, {1, ratio - 1, 1}});
    for (const int sequence : {0, 1}) compressor.ExpectFormula(sequence);
    EXPECT_EQ(box.faults(), Faults{});
  });
}

TEST_P(StateTest, ARowWhoseStateHasNoPageIsNotWritten) {
  ForEachKind([](Sandbox& box, Kind kind, int ratio) {
    Compressor compressor(box, kind, 1, ratio);
    compressor.Step({{0, 0, ratio - 1}});
    std::ranges::fill(compressor.state_table, -2);
    compressor.Step({{0, ratio - 1, 1}});
    EXPECT_FALSE(compressor.Written(0, 0));
    EXPECT_THAT(box.faults(), ElementsAre(Key("page")));
  });
}

}  // namespace
}  // namespace attnprep::tests
