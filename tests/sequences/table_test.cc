#include "tests/sequences/table_fixture.h"

namespace attnprep::service {
namespace {

using ::testing::ElementsAre;

TEST_F(TableTest, KeepsOnlyWhatTheLastTwoCommitsNeed) {
  Extend(a_, 1001);  // Positions 874.. of the window, 996.. of ratio-4 state, 1000 of ratio-128.
  EXPECT_THAT(Used(), ElementsAre(4, 3, 2, 1));
  Extend(a_, 1047);  // At 2048: 1921.., 2044.., none.
  EXPECT_THAT(Used(), ElementsAre(8, 3 + 2, 2 + 1, 1));
  Extend(a_, 1);
  EXPECT_THAT(Used(), ElementsAre(9, 3, 2, 1));
  EXPECT_TRUE(table_->Release(a_));
  EXPECT_FALSE(table_->Release(a_));
  EXPECT_THAT(Used(), ElementsAre(0, 0, 0, 0));
}

TEST_F(TableTest, AStepNamesNoMorePagesInALongContext) {
  Extend(a_, 1001);
  const size_t early = Extend(a_, 1);
  for (int i = 0; i < 11; ++i) Extend(a_, 8192);
  EXPECT_EQ(Extend(a_, 1), early);
}

TEST_F(TableTest, AForkSharesUntilItWrites) {
  Extend(a_, 1001);
  const uint64_t child = Must(table_->Fork(a_, "child", {}));
  EXPECT_THAT(Used(), ElementsAre(4, 3, 2, 1));
  const SequenceTable::StepDescriptor* descriptor =
      Must(table_->Append(Request({{a_, 1}, {child, 1}})));
  EXPECT_EQ(descriptor->copies.size(), 3);  // The child's last context, window and ratio-4 pages.
  EXPECT_THAT(Used(), ElementsAre(5, 4, 3, 3));
}

TEST_F(TableTest, AnOldPointGetsTheNearestThatWorks) {
  Extend(a_, 1000, 512);
  Extend(a_, 1000);
  Extend(a_, 1);
  EXPECT_FAILS(table_->Fork(a_, "c", 1000), kFailedPrecondition, "works is 512, or going up 2000");
  EXPECT_FAILS(table_->Truncate(a_, 256), kFailedPrecondition, "works is 0, or going up 512");
  EXPECT_FAILS(table_->Pin(a_, 2002), kOutOfRange, "has 2001 committed");
  EXPECT_OK(table_->Truncate(a_, 2000));
  EXPECT_OK(table_->Truncate(a_, 512));
  EXPECT_THAT(Used(), ElementsAre(2, 2, 1, 0));
}

TEST_F(TableTest, OutOfPagesChangesNothingAndSaysHowMany) {
  table_.emplace(Flash(/*context_pages=*/5), 0);
  const uint64_t a = Must(Create("a"));
  const uint64_t b = Must(Create("b"));
  Extend(b, 768);
  const std::vector<uint32_t> used = Used();
  EXPECT_FAILS(table_->Append(Request({{a, 1024}, {b, 256}})), kResourceExhausted,
               R"(pool "context" is missing 3)");
  EXPECT_EQ(Used(), used);
  EXPECT_EQ(table_->Describe(a).scheduled_length(), 0);
  EXPECT_OK(table_->Append(Request({{a, 256}, {b, 256}})));
}

TEST_F(TableTest, AStepThatCanNeverFitIsNotToldToWait) {
  table_.emplace(Flash(/*context_pages=*/5), 0);
  const uint64_t a = Must(Create("a"));
  const uint64_t b = Must(Create("b"));
  EXPECT_FAILS(table_->Append(Request({{a, 1024}, {b, 1024}})), kOutOfRange, "budget_bytes");
  Extend(a, 1280);
  EXPECT_FAILS(table_->Append(Request({{a, 1}})), kOutOfRange, "at 1281 tokens");
  EXPECT_FAILS(table_->Append(Request({{b, 1}})), kResourceExhausted, "is missing 1");
}

TEST_F(TableTest, TheDefaultBudgetHoldsAllSequencesWithAllStepsInFlight) {
  for (const bool row_state : {false, true}) {
    for (const auto& [count, chunk] : std::vector<std::pair<uint32_t, uint32_t>>{
             {1, 8192}, {3, 2730}, {64, 1}, {64, 6}, {64, 127}, {256, 31}}) {
      v1::ModelSpec spec;
      spec.set_preset("deepseek-v4-flash");
      spec.set_row_state(row_state);
      spec.set_managed(true);
      spec.set_max_sequences(count);
      spec.set_max_draft_tokens(6);
      const uint32_t steps = std::max(12U, 300 / chunk);
      spec.set_expected_context(steps * chunk);
      table_.emplace(Must(LayOutModel(spec)).model, 0);
      std::vector<std::pair<uint64_t, uint32_t>> batch;
      while (batch.size() < count) {
        batch.emplace_back(Must(Create(absl::StrCat(batch.size()))), chunk);
      }
      for (uint32_t step = 1; step <= steps; ++step) {
        if (step > kernels::kStepSlots) Must(Commit(step - kernels::kStepSlots));
        ASSERT_OK(table_->Append(Request(batch))) << count << " x " << chunk << ", step " << step;
      }
    }
  }
}

TEST_F(TableTest, RepeatedCallsDoNoHarm) {
  EXPECT_EQ(Must(Create("a")), a_);
  const v1::AppendRequest request = Request({{a_, 5}, {b_, 300}});
  Must(table_->Append(request));
  const std::vector<uint32_t> used = Used();
  EXPECT_EQ(Must(table_->Append(request))->requests[1].start, 0);
  EXPECT_EQ(Used(), used);
  EXPECT_THAT(Must(Commit(1, {2, 300})).lengths(), ElementsAre(2, 300));
  EXPECT_THAT(Must(Commit(1, {2, 300})).lengths(), ElementsAre(2, 300));
  EXPECT_FAILS(table_->Append(request), kFailedPrecondition, "the next step is 2");
  EXPECT_EQ(Must(table_->Fork(b_, "c", {})), Must(table_->Fork(b_, "c", {})));
  EXPECT_FAILS(table_->Fork(a_, "c", {}), kAlreadyExists, R"("c")");
  EXPECT_FAILS(Create("a"), kAlreadyExists, R"("a")");
}

TEST_F(TableTest, AfterRejectedDraftsOnlyAStepThatDecodesGoesOn) {
  Must(table_->Append(Request({{a_, 4}, {b_, 4}})));
  EXPECT_EQ(Must(table_->Append(Request({{a_, 4}, {b_, 40}})))->requests[0].start, 4);
  EXPECT_FAILS(Commit(2), kFailedPrecondition, "step 1 must be committed first");
  Must(Commit(1, {3, 2}));
  EXPECT_EQ(table_->Describe(a_).scheduled_length(), 7);
  const v1::CommitResponse second = Must(Commit(2));
  EXPECT_THAT(second.lengths(), ElementsAre(7, 2));
  EXPECT_THAT(second.dropped(), ElementsAre(1));
}

TEST_F(TableTest, AnAbortedStepIsRolledBack) {
  Extend(a_, 10);
  const std::vector<uint32_t> used = Used();
  Must(table_->Append(Request({{a_, 500}})));
  EXPECT_FAILS(Commit(2, {}, /*aborted=*/true), kAborted, "step 2");
  EXPECT_FAILS(Commit(2), kAborted, "step 2");
  EXPECT_EQ(table_->Describe(a_).scheduled_length(), 10);
  EXPECT_EQ(Used(), used);
}

TEST_F(TableTest, AnImportTakesNoPageThatAStepStillReads) {
  table_.emplace(Flash(/*context_pages=*/3), 0);
  const uint64_t a = Must(Create("a"));
  Extend(a, 512);
  Must(table_->Append(Request({{a, 1}})));
  table_->Release(a);
  v1::ExportedSequence other;
  other.set_key("other");
  other.set_length(512);
  SequenceTable::PageSet needed = Must(table_->PagesNeeded(other));
  EXPECT_FAILS(table_->Adopt(other, false, needed), kResourceExhausted, "is missing 2");
  Must(Commit(2));
  const uint64_t imported = Must(table_->Adopt(other, false, needed));
  EXPECT_FAILS(table_->Append(Request({{imported, 1}})), kFailedPrecondition, "being imported");
}

TEST_F(TableTest, BadRequestsAreNamed) {
  EXPECT_FAILS(Create(""), kInvalidArgument, "key has 0 bytes");
  EXPECT_FAILS(table_->Append(Request({{a_, 1}, {a_, 1}})), kInvalidArgument, "a second time");
  EXPECT_FAILS(table_->Append(Request({{a_, 1}, {77, 1}})), kNotFound, "sequences[1] is 77");
  EXPECT_FAILS(table_->Append(Request({{a_, 0}})), kInvalidArgument, "tokens[0] is 0");
  EXPECT_FAILS(table_->Append(Request({{a_, UINT32_MAX}, {b_, 2}})), kInvalidArgument,
               "max_step_tokens");
  v1::AppendRequest request = Request({{a_, 300}});
  request.add_checkpoints(128);
  EXPECT_FAILS(table_->Append(request), kInvalidArgument, "multiple of 256");
  for (int i = 0; i < 4; ++i) Must(table_->Append(Request({{a_, 7}})));
  EXPECT_FAILS(table_->Append(Request({{a_, 1}})), kFailedPrecondition, "4 steps are uncommitted");
  EXPECT_FAILS(Commit(1, {6}), kInvalidArgument, "whole or not at all");
  EXPECT_FAILS(Commit(1, {7, 7}), kInvalidArgument, "accepted has 2 entries");
  Must(Create("c"));
  Must(Create("d"));
  EXPECT_FAILS(Create("e"), kResourceExhausted, "max_sequences");
}

}  // namespace
}  // namespace attnprep::service
