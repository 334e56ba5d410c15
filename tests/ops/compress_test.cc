// The compressors, over whole sequences fed in steps.
#include "tests/ops/compressor.h"

namespace attnprep::tests {
namespace {

class CompressTest : public DeviceTest {
 protected:
  void RunRandomSteps(Kind kind) {
    RunScenario(
        [&](Sandbox& box) {
          // With scrambled positions a step may read the very rows that it saves.
          if (box.options().wild) return;
          const bool large = box.options().large;
          const int sequences = large ? 2 : box.Between(1, IsRatio128(kind) ? 2 : 3);
          const int length = large              ? 660
                             : IsRatio128(kind) ? box.Between(256, 270)
                                                : box.Between(9, 40);
          Compressor compressor(box, kind, sequences, length);
          compressor.FeedInRandomSteps(sequences, large ? 600 : length / 2);
          for (int s = 0; s < sequences; ++s) compressor.ExpectFormula(s);
        },
        kRounding, 4);
  }
};
ON_BOTH_DEVICES(CompressTest);

TEST_P(CompressTest, Ratio4) { RunRandomSteps(Kind::kMain4); }
TEST_P(CompressTest, Ratio4OfTheIndexer) { RunRandomSteps(Kind::kIndex4); }
TEST_P(CompressTest, Ratio128) { RunRandomSteps(Kind::kRows128); }
TEST_P(CompressTest, Ratio128Online) { RunRandomSteps(Kind::kOnline128); }
TEST_P(CompressTest, PooledKeys) { RunRandomSteps(Kind::kPooledKeys); }

TEST_P(CompressTest, WildInputIsCountedAndStaysInItsRows) {
  for (const Kind kind : kKinds) {
    Sandbox box(GetParam(), 1, {.strided = true, .wild = true});
    Compressor compressor(box, kind, 2, 260);
    compressor.FeedInRandomSteps(2, 200);
    EXPECT_THAT(box.faults(), testing::Contains(testing::Key("position")));
    compressor.ExpectNoStrayWrites();
  }
}

TEST_P(CompressTest, SavedRowsGiveTheSameBytesForAnyChunking) {
  for (const Kind kind : {Kind::kMain4, Kind::kIndex4, Kind::kRows128, Kind::kPooledKeys}) {
    // On the GPU the whole is long enough for a prefill's kernels, and the chunks take a decode's.
    const int length = GetParam() == "cuda" ? 520 : IsRatio128(kind) ? 130 : 30;
    Sandbox box(GetParam(), 1, {.usual = true}), other(GetParam(), 1, {.usual = true});
    Compressor whole(box, kind, 1, length), chunked(other, kind, 1, length);
    whole.Step({{0, 0, length}});
    chunked.FeedInRandomSteps(1, length / 4);
    EXPECT_EQ(whole.Rows(0), chunked.Rows(0));
  }
}

// On the GPU a step with more than 24 groups has a kernel of its own.
TEST_P(CompressTest, ALargeMixedStepOfRatio128GivesTheBytesOfSmallOnes) {
  const int sequences = GetParam() == "cuda" ? 65 : 2;
  Sandbox box(GetParam(), 1, {.usual = true}), other(GetParam(), 1, {.usual = true});
  Compressor large(box, Kind::kRows128, sequences, 256),
      small(other, Kind::kRows128, sequences, 256);
  // Each sequence ends a group with saved members and leaves one open. The first ends are evenly
  // spaced, so that some clusters pool several groups.
  std::vector<Compressor::Run> before, step, after, whole;
  for (int s = 0; s < sequences; ++s) {
    const int first = s < 40 ? 50 : 10 + s, count = s < 40 ? 117 : 128;
    before.push_back({s, 0, first});
    step.push_back({s, first, count});
    after.push_back({s, first + count, 256 - first - count});
    whole.push_back({s, 0, 256});
    if (whole.size() == 11 || s == sequences - 1) small.Step(std::exchange(whole, {}));
  }
  for (const auto& runs : {before, step, after}) large.Step(runs);
  for (int s = 0; s < sequences; ++s) EXPECT_EQ(large.Rows(s), small.Rows(s)) << "sequence " << s;
  large.ExpectFormula(sequences - 1);
  EXPECT_EQ(box.faults(), Faults{});
}

TEST_P(CompressTest, ADecodeBatchCanEndAllItsGroupsAtOnce) {
  for (const Kind kind : kKinds) {
    Sandbox box(GetParam());
    const int sequences = GetParam() == "cuda" ? 35 : 2, length = IsRatio128(kind) ? 128 : 8;
    Compressor compressor(box, kind, sequences, length);
    std::vector<Compressor::Run> prefill, decode;
    for (int s = 0; s < sequences; ++s) {
      prefill.push_back({s, 0, length - 1});
      decode.push_back({s, length - 1, 1});
    }
    compressor.Step(prefill);
    compressor.Step(decode);
    for (int s = 0; s < sequences; ++s) compressor.ExpectFormula(s);
  }
}

TEST_P(CompressTest, RejectedDraftsLeaveNoTrace) {
  constexpr int kDrafts = 6;
  for (const Kind kind : kKinds) {
    // The drafts cross the end of a group.
    const int start = IsRatio128(kind) ? 125 : 6, length = start + 10;
    Sandbox box(GetParam());
    Compressor plain(box, kind, 1, length);
    plain.Step({{0, 0, start}});
    for (int p = start; p < length; ++p) plain.Step({{0, p, 1}});
    for (int accepted = 1; accepted <= kDrafts; ++accepted) {
      Sandbox other(GetParam());
      Compressor drafted(other, kind, 1, length);
      drafted.Step({{0, 0, start}});
      drafted.Step({{0, start, kDrafts, kDrafts - accepted}}, {{"state.rollback_tokens", kDrafts}});
      drafted.Step({{0, start + accepted, length - start - accepted}});
      EXPECT_EQ(drafted.Rows(0), plain.Rows(0))
          << "kind " << static_cast<int>(kind) << ", accepted " << accepted;
    }
  }
}

TEST_P(CompressTest, ASharedPrefixOf256TokensCanBeResumed) {
  for (const Kind kind : kKinds) {
    Sandbox box(GetParam());
    Compressor compressor(box, kind, 2, IsRatio128(kind) ? 384 : 280);
    const int length = compressor.ratio() == 128 ? 384 : 280;
    compressor.SharePrefix(256);
    compressor.Step({{0, 0, length}}, {{"state.prefix_block", 256}});
    compressor.Step({{1, 256, length - 256}});
    compressor.ExpectFormula(1, 256 / compressor.ratio());
  }
}

TEST_P(CompressTest, OnlyTheStateThatCanBeNeededIsSaved) {
  const auto expect_saved = [&](Kind kind, int length, const Settings& settings,
                                const Ints& positions) {
    Sandbox box(GetParam());
    Compressor compressor(box, kind, 1, length);
    compressor.Step({{0, 0, length}}, settings);
    Ints saved;
    for (int p = 0; p < length; ++p) {
      if (!std::isnan(box.Decode(compressor.state, compressor.StateSlot(0, p)).values[0]))
        saved.push_back(p);
    }
    EXPECT_EQ(saved, positions);
  };
  expect_saved(Kind::kIndex4, 26, {{"state.prefix_block", 16}},
               {12, 13, 14, 15, 20, 21, 22, 23, 24, 25});
  expect_saved(Kind::kRows128, 131, {}, {128, 129, 130});
  expect_saved(Kind::kOnline128, 170, {{"state.rollback_tokens", 2}}, {167, 168, 169});
  expect_saved(Kind::kPooledKeys, 9, {}, {8});
}

TEST_P(CompressTest, ANanSpoilsOnlyTheRowThatPoolsIt) {
  Sandbox box(GetParam()), other(GetParam());
  Compressor clean(box, Kind::kMain4, 1, 16), spoiled(other, Kind::kMain4, 1, 16);
  spoiled.InputAt(0, 5, 3) = NAN;  // In the half that feeds the next group.
  clean.Step({{0, 0, 16}});
  spoiled.Step({{0, 0, 16}});
  for (const int g : {0, 1, 3}) EXPECT_EQ(clean.Rows(0)[g], spoiled.Rows(0)[g]);
  EXPECT_EQ(other.faults(), (Faults{{"non_finite", 1}}));
}

TEST_P(CompressTest, AnAbortedStepWritesNothing) {
  for (const Kind kind : kKinds) {
    Sandbox box(GetParam());
    Compressor compressor(box, kind, 1, 170);
    box.Abort();
    compressor.Step({{0, 0, 170}});
    box.ExpectOnlyWritten(compressor.view, {});
    box.ExpectOnlyWritten(compressor.state, {});
  }
}

}  // namespace
}  // namespace attnprep::tests
