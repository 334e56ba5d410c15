// The rows that the tokens of a DSpark block see.
#include <algorithm>
#include <numeric>

#include "tests/ops/sandbox.h"

namespace attnprep::tests {
namespace {

using testing::ElementsAre;

using BlockWindowTest = DeviceTest;
ON_BOTH_DEVICES(BlockWindowTest);

// Two requests on one table of pages of 64, in which a position is its own slot until page 4.
Outputs MapBlocks(Sandbox& box, const Ints& positions, const Ints& requests) {
  return box.Run(
      "block_window_indices",
      {{"positions", box.Integers(kInt64, positions)},
       {"token_to_request", box.Integers(kInt32, requests)},
       {"block_table.table", box.Integers(kInt32, {0, 1, 2, 3, 9, 0, 1, 2, 3, 9}, {2, 5})},
       {"view", box.AddView(PAGE_FORMAT_KV584, 64, 4)},
       {"window", 128},
       {"max_block", 5}});
}

TEST_P(BlockWindowTest, FiveTokensAfter190SeePositions62To194) {
  Sandbox box(GetParam());
  const Outputs out = MapBlocks(box, {190, 191, 192, 193, 194}, Ints(5, 1));
  Ints row(192, -1), want;
  std::iota(row.begin(), row.begin() + 133, 62);
  for (int t = 0; t < 5; ++t) want.insert(want.end(), row.begin(), row.end());
  EXPECT_THAT(out.at("slots_out").shape(), ElementsAre(5, 1, 192));
  EXPECT_EQ(box.Integers(out.at("slots_out")), want);
  EXPECT_EQ(box.Integers(out.at("lengths_out")), Ints(5, 133));
  EXPECT_EQ(box.faults(), Faults());
}

void RandomBlocks(Sandbox& box) {
  const int requests = box.options().large ? 70 : box.Between(1, 4), width = 30;
  const int window = box.UsualOr({128, 7, 60}), max_block = box.UsualOr({16, 5, 1, 40});
  const int page_rows = box.UsualOr({64, 16}), columns = (window + max_block + 63) / 64 * 64;
  const Ints table = box.Draw(requests * width, 0, 19);
  Ints positions, token_to_request, valid, want, lengths;
  for (const int64_t request : box.Distinct(requests, requests)) {
    const int start = box.OneOf({0, window - 1, window, box.Between(0, 400)});
    const int size = box.Between(1, max_block), padding = box.Between(0, 2);
    for (int i = 0; i < size + padding; ++i) {
      positions.push_back(start + i);
      token_to_request.push_back(request);
      valid.push_back(i < size);
      Ints row;
      for (int p = std::max(start - window, 0); i < size && p < start + size; ++p) {
        row.push_back(table[request * width + p / page_rows] * page_rows + p % page_rows);
      }
      lengths.push_back(std::ssize(row));
      row.resize(columns, -1);
      want.insert(want.end(), row.begin(), row.end());
    }
  }
  const v1::Tensor slots = box.Poisoned(kInt32, {std::ssize(positions), 1, columns});
  const Outputs out =
      box.Run("block_window_indices",
              {{"positions", box.Integers(kInt64, positions)},
               {"token_to_request", box.Integers(kInt32, token_to_request)},
               {"valid", box.Integers(kBool, valid)},
               {"block_table.table", box.Integers(kInt32, table, {requests, width})},
               {"view", box.AddView(PAGE_FORMAT_KV584, page_rows, 20)},
               {"window", window},
               {"max_block", max_block},
               {"slots_out", slots}});
  if (box.options().wild) return;
  EXPECT_EQ(box.Integers(slots), want);
  EXPECT_EQ(box.Integers(out.at("lengths_out")), lengths);
}

TEST_P(BlockWindowTest, BlocksOfAnyLengthAmongPadding) { RunScenario(RandomBlocks, kExact); }

TEST_P(BlockWindowTest, ABadBlockIsCountedAndSparesItsNeighbours) {
  Sandbox box(GetParam());
  // Too long; sound; with a gap; of no request; before position 0.
  const Outputs out =
      MapBlocks(box, {0, 1, 2, 3, 4, 5, 7, 8, 3, 5, 1, -1}, {0, 0, 0, 0, 0, 0, 1, 1, 0, 0, 2, 1});
  EXPECT_THAT(box.Integers(out.at("lengths_out")), ElementsAre(0, 0, 0, 0, 0, 0, 9, 9, 0, 0, 0, 0));
  EXPECT_EQ(std::ranges::count(box.Integers(out.at("slots_out")), -1), 12 * 192 - 2 * 9);
  EXPECT_EQ(box.faults(), (Faults{{"length", 6}, {"position", 3}, {"request", 1}}));
}

TEST_P(BlockWindowTest, APageOutOfRangeIsLeftOut) {
  Sandbox box(GetParam());
  const Ints slots = box.Integers(MapBlocks(box, {256}, {0}).at("slots_out"));
  EXPECT_THAT(Ints(slots.begin() + 126, slots.begin() + 130), ElementsAre(254, 255, -1, -1));
  EXPECT_EQ(box.faults(), (Faults{{"page", 1}}));
}

TEST_P(BlockWindowTest, AnAbortedPlanGetsEmptyRows) {
  Sandbox box(GetParam());
  box.Abort();
  const Outputs out = MapBlocks(box, {7}, {0});
  EXPECT_EQ(box.Integers(out.at("slots_out")), Ints(192, -1));
  EXPECT_THAT(box.Integers(out.at("lengths_out")), ElementsAre(0));
}

}  // namespace
}  // namespace attnprep::tests
