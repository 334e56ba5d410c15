// The index maps that share a selection's launch.
#include <algorithm>
#include <numeric>

#include "kernels/ops/all.h"
#include "tests/ops/ranking.h"
#include "tests/ops/sandbox.h"

namespace attnprep::tests {
namespace {

using SelectMapsTest = DeviceTest;
ON_BOTH_DEVICES(SelectMapsTest);

// Tokens of one request, and a selection among what each sees.
struct Selection {
  Selection(Sandbox& box, int ratio)
      : tokens(box.options().large ? 70 : box.Between(1, 4)),
        top_k(box.UsualOr({512, 1, 100, 2048})),
        width(box.options().large ? 3000 : box.OneOf({700, 9000})),
        first(box.Between(0, width * ratio - tokens)),
        position(tokens),
        slots(box.Draw(tokens, -1, 5)),
        scores(box.Normals(tokens * width)),
        valid(box.Integers(kInt64, slots)),
        indices(box.Poisoned(kInt32, {tokens, top_k})) {
    std::iota(position.begin(), position.end(), first);
    positions = box.Integers(kInt64, position);
    op = MakeOp("select_top_k",
                {{"scores", box.Scores(box.UsualOr({kFp32, kBf16}), {tokens, width}, scores)},
                 {"positions", positions},
                 {"ratio", ratio},
                 {"valid", valid},
                 {"top_k", top_k},
                 {"indices_out", indices}});
    for (int64_t t = 0; t < tokens; ++t) {
      const int64_t seen = slots[t] < 0 ? 0 : (position[t] + 1) / ratio;
      const Ints best = BestOf(Ranking(&scores[t * width], seen), top_k);
      want.insert(want.end(), best.begin(), best.end());
    }
  }

  // An index map of the `list`, over pages that hold every row.
  v1::Operation Map(Sandbox& box, std::string_view kind, const v1::Tensor& list,
                    Settings more) const {
    const int64_t pages = 4 * width / 64 + 1;
    more.insert(more.end(),
                {{"indices", list},
                 {"token_to_request", box.Integers(kInt32, Ints(tokens))},
                 {"block_table.table", box.Integers(kInt32, box.Draw(pages, 0, 9), {1, pages})},
                 {"view", box.AddView(PAGE_FORMAT_INDEX_MXFP4, 64, 10)},
                 {"valid", valid},
                 {"positions", positions},
                 {"pad_to", box.OneOf({1, 128})}});
    return MakeOp(kind, more);
  }

  int64_t tokens, top_k, width, first;
  Ints position, slots, want;
  Reals scores;
  v1::Tensor valid, indices, positions;
  v1::Operation op;
};

// The maps' own tests hold them against their definitions when they run alone.
void ExpectOneLaunchLikeSeveral(Sandbox& box, const Selection& selection, const Ops& ops) {
  const auto program = runtime::Compile({ops.begin(), ops.end()}, box).value().program;
  ASSERT_EQ(program->groups.size(), 1);
  ASSERT_EQ(program->groups[0].size(), 1);
  Outputs together = box.Run(ops), apart;
  if (!box.options().wild) {
    EXPECT_EQ(box.Integers(selection.indices), selection.want);
  }
  for (const v1::Operation& op : ops) apart = box.Run(Ops{op});
  ASSERT_FALSE(apart.empty());
  for (const auto& [name, tensor] : apart) {
    EXPECT_EQ(box.Integers(together.at(name)), box.Integers(tensor)) << name;
  }
}

void ThenSlots(Sandbox& box) {
  const Selection s(box, 4);
  Settings settings = {{"ratio", 4}};
  if (box.Coin())
    settings.emplace_back("block_table.slot_map", box.Integers(kInt64, box.Distinct(640, 640)));
  ExpectOneLaunchLikeSeveral(box, s, {s.op, s.Map(box, "global_topk", s.indices, settings)});
}

void ThenRemap(Sandbox& box) {
  const Selection s(box, 1);
  const v1::Operation remap =
      s.Map(box, "remap_indices", s.indices,
            {{"compact", int{box.Coin()}},
             {"safe_lengths", int{box.Coin()}},
             {"context_parallel.size", box.Between(1, 3)},
             {"prefill_request", box.Integers(kInt32, box.Draw(s.tokens, -1, 0))},
             {"prefill_starts", box.Integers(kInt32, {500})}});
  ExpectOneLaunchLikeSeveral(box, s, {s.op, remap});
}

void ThenPools(Sandbox& box) {
  const Selection s(box, 4);
  const v1::Tensor expanded = box.Poisoned(kInt32, {s.tokens, (4 * s.top_k + 130) / 128 * 128});
  const v1::Operation expand = MakeOp("expand_pools", {{"pools", s.indices},
                                                       {"positions", s.positions},
                                                       {"valid", s.valid},
                                                       {"indices_out", expanded}});
  ExpectOneLaunchLikeSeveral(
      box, s, {s.op, expand, s.Map(box, "remap_indices", expanded, {{"compact", 1}})});
}

void ThenWindow(Sandbox& box) {
  const Selection s(box, 4);
  const int64_t length = s.first + s.tokens, gathered = std::min(length, s.tokens + 127);
  const v1::Operation combine =
      MakeOp("combine_topk_window", {{"indices", s.indices},
                                     {"query_starts", box.Integers(kInt32, {0, s.tokens})},
                                     {"seq_lens", box.Integers(kInt32, {length})},
                                     {"gather_lens", box.Integers(kInt32, {gathered})},
                                     {"ratio", 4},
                                     {"window", 128},
                                     {"window_offset", s.width},
                                     {"request_rows", s.width + gathered},
                                     {"valid", s.valid}});
  ExpectOneLaunchLikeSeveral(box, s, {s.op, combine});
}

TEST_P(SelectMapsTest, SlotsFollowInTheSameLaunch) { RunScenario(ThenSlots, kExact, 4); }
TEST_P(SelectMapsTest, ARemapFollowsInTheSameLaunch) { RunScenario(ThenRemap, kExact, 4); }
TEST_P(SelectMapsTest, PoolsAndTheirRemapFollowInTheSameLaunch) {
  RunScenario(ThenPools, kExact, 4);
}
TEST_P(SelectMapsTest, TheWindowFollowsInTheSameLaunch) { RunScenario(ThenWindow, kExact, 4); }

TEST_P(SelectMapsTest, AnAbortedPlanSelectsNothing) {
  Sandbox box(GetParam());
  const Selection s(box, 1);
  box.Abort();
  const Outputs out = box.Run({s.op, s.Map(box, "global_topk", s.indices, {})});
  EXPECT_THAT(box.Integers(s.indices), testing::Each(-1));
  EXPECT_THAT(box.Integers(out.at("slots_out")), testing::Each(-1));
}

// Rows of one launch run in any order, so one row's slots could reach another's scores.
TEST(SelectGroupsTest, AMapThatWritesTheScoresWaitsForAllRows) {
  Sandbox box("cpu");
  const Selection s(box, 1);
  v1::Tensor lengths = s.op.select_top_k().scores();
  lengths.set_dtype(kInt32);
  lengths.mutable_shape()->Truncate(1);
  lengths.clear_strides();
  const Ops ops = {s.op, s.Map(box, "global_topk", s.indices, {{"lengths_out", lengths}})};
  EXPECT_EQ(runtime::Compile({ops.begin(), ops.end()}, box).value().program->groups.size(), 2);
}

}  // namespace
}  // namespace attnprep::tests
