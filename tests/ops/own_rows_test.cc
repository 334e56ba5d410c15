// A token reaches only the rows of its own request, and padding reaches none.
#include "tests/ops/sandbox.h"

namespace attnprep::tests {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;

using OwnRowsTest = DeviceTest;
ON_BOTH_DEVICES(OwnRowsTest);

// Every row has a page, so only its token's position tells a stale entry from a good one.
void ExpectStaleEntriesDropped(const std::string& device, std::string_view kind, int tokens,
                               int top_k) {
  constexpr int kRatio = 4, kRows = 64;
  Sandbox box(device);
  const bool compact = kind == "global_topk";
  Ints positions(tokens), indices, want, lengths;
  uint64_t stale = 0;
  for (int t = 0; t < tokens; ++t) {
    const int seen = 1 + t % (kRows - 1);
    positions[t] = seen * kRatio - 1 + t % kRatio;
    Ints row = box.Draw(top_k, 0, seen - 1);
    if (t % 3 != 0) row[t * 7 % top_k] = seen;
    indices.insert(indices.end(), row.begin(), row.end());
    for (int64_t& entry : row) entry = entry < seen ? 3 * kRows + entry : -1;
    stale += t % 3 != 0;
    lengths.push_back(top_k - (t % 3 != 0));
    if (compact) std::erase(row, -1);
    row.resize(top_k, -1);
    want.insert(want.end(), row.begin(), row.end());
  }
  const Outputs out = box.Run(kind, {{"indices", box.Integers(kInt32, indices, {tokens, top_k})},
                                     {"positions", box.Integers(kInt64, positions)},
                                     {"ratio", kRatio},
                                     {"token_to_request", box.Integers(kInt32, Ints(tokens))},
                                     {"block_table.table", box.Integers(kInt32, {3}, {1, 1})},
                                     {"view", box.AddView(PAGE_FORMAT_INDEX_MXFP4, kRows, 4)}});
  EXPECT_EQ(box.Integers(out.at("slots_out")), want);
  EXPECT_EQ(box.Integers(out.at("lengths_out")), lengths);
  EXPECT_EQ(box.faults(), (Faults{{"index", stale}}));
}

TEST_P(OwnRowsTest, AnIndexPastItsTokensRowsIsDropped) {
  for (const std::string_view kind : {"global_topk", "remap_indices"}) {
    ExpectStaleEntriesDropped(GetParam(), kind, 9, 512);
    ExpectStaleEntriesDropped(GetParam(), kind, 9, 2048);
    if (GetParam() == "cuda") ExpectStaleEntriesDropped(GetParam(), kind, 1030, 644);
  }
}

TEST_P(OwnRowsTest, APrefillIndexDoesNotReachTheNextRequestsGatheredRows) {
  Sandbox box(GetParam());
  const Outputs remapped =
      box.Run("remap_indices", {{"indices", box.Integers(kInt32, {7, 8, 7, 8, 0, 0}, {3, 2})},
                                {"positions", box.Integers(kInt64, {7, 8, -1})},
                                {"token_to_request", box.Integers(kInt32, {0, 0, 0})},
                                {"prefill_request", box.Integers(kInt32, {0, 1, 1})},
                                {"prefill_starts", box.Integers(kInt32, {0, 8})},
                                {"block_table.table", box.Integers(kInt32, {0}, {1, 1})},
                                {"view", box.AddView(PAGE_FORMAT_KV656, 64, 1)}});
  EXPECT_THAT(box.Integers(remapped.at("slots_out")), ElementsAre(7, -1, 15, 16, -1, -1));
  EXPECT_EQ(box.faults(), (Faults{{"index", 1}, {"position", 1}}));

  // The first request has two compressed rows, where the longer second has ten.
  const Outputs combined =
      box.Run("combine_topk_window", {{"indices", box.Integers(kInt32, {1, 2, 1, 2}, {2, 2})},
                                      {"query_starts", box.Integers(kInt32, {0, 1, 2})},
                                      {"seq_lens", box.Integers(kInt32, {8, 40})},
                                      {"gather_lens", box.Integers(kInt32, {1, 1})},
                                      {"ratio", 4},
                                      {"window", 1},
                                      {"request_rows", 11},
                                      {"window_offset", 10}});
  const Ints rows = box.Integers(combined.at("indices_out"));
  EXPECT_THAT(std::span(rows).first(3), ElementsAre(1, -1, 10));
  EXPECT_THAT(std::span(rows).subspan(128, 3), ElementsAre(12, 13, 21));
  EXPECT_EQ(box.faults(), (Faults{{"index", 2}, {"position", 1}}));
}

TEST_P(OwnRowsTest, ATableOfAnyGranularityFindsTheSameCompressedRows) {
  const Ints pages = {3, 1};  // Of 256 tokens.
  for (const int tokens : {1, GetParam() == "cuda" ? 1030 : 2}) {
    for (const int ratio : {4, 128}) {
      for (const int entry_tokens : {1, 2, 16, 256}) {
        SCOPED_TRACE(absl::StrCat("ratio ", ratio, ", entries of ", entry_tokens));
        Sandbox box(GetParam());
        const int rows = 512 / ratio, page_rows = 256 / ratio;
        Ints table, indices, want;
        for (int p = 0; p < 512; p += entry_tokens)
          table.push_back((pages[p / 256] * 256 + p % 256) / entry_tokens);
        for (int i = 0; i < tokens * rows; ++i) {
          indices.push_back(i % rows);
          want.push_back(pages[i % rows / page_rows] * page_rows + i % page_rows);
        }
        const auto run = [&](std::string_view kind, Settings settings) {
          settings.insert(
              settings.end(),
              {{"positions", box.Integers(kInt64, Ints(tokens, 511))},
               {"token_to_request", box.Integers(kInt32, Ints(tokens))},
               {"ratio", ratio},
               {"block_table.table", box.Integers(kInt32, table, {1, std::ssize(table)})},
               {"block_table.page_rows", entry_tokens},
               {"block_table.ratio", ratio},
               {"view", box.AddView(PAGE_FORMAT_INDEX_MXFP4, page_rows, 4)}});
          return box.Integers(box.Run(kind, settings).at("slots_out"));
        };
        EXPECT_THAT(run("compressed_slots", {}), Each(want.back()));
        EXPECT_EQ(run("compressed_indices", {{"width", rows}}), want);
        EXPECT_EQ(run("global_topk", {{"indices", box.Integers(kInt32, indices, {tokens, rows})}}),
                  want);
        EXPECT_EQ(box.faults(), Faults{});
      }
    }
  }
}

TEST_P(OwnRowsTest, EntriesThatSplitACompressedRowAreRefused) {
  Sandbox box(GetParam());
  const v1::Operation op =
      MakeOp("compressed_slots", {{"positions", box.Integers(kInt64, {3})},
                                  {"token_to_request", box.Integers(kInt32, {0})},
                                  {"ratio", 4},
                                  {"block_table.table", box.Integers(kInt32, {0}, {1, 1})},
                                  {"block_table.page_rows", 6},
                                  {"block_table.ratio", 4},
                                  {"view", box.AddView(PAGE_FORMAT_KV584, 64, 1)}});
  EXPECT_THAT(box.TryRun({op}).status().message(), HasSubstr("block_table.page_rows is 6"));
}

TEST_P(OwnRowsTest, TokensThatDisagreeWithTheHostAreCountedAndLeftOut) {
  Sandbox box(GetParam());
  // The host has positions 2 to 4 and then 0 to 2, and the batch has padding after them.
  const Outputs out =
      box.Run("check_chunk", {{"positions", box.Integers(kInt64, {2, 3, 5, 0, 1, 2, 9})},
                              {"token_to_request", box.Integers(kInt32, {7, 7, 7, 4, 7, 4, 9})},
                              {"query_starts", box.Integers(kInt32, {10, 13, 16})},
                              {"seq_lens", box.Integers(kInt32, {5, 3})}});
  EXPECT_THAT(box.Integers(out.at("requests_out")), ElementsAre(7, 4));
  EXPECT_THAT(box.Integers(out.at("valid_out")), ElementsAre(0, 0, -1, 0, -1, 0, -1));
  EXPECT_THAT(box.Integers(out.at("places_out")), ElementsAre(0, 0, 0, 1, 0, 1, 0));
  EXPECT_EQ(box.faults(), (Faults{{"position", 1}, {"request", 1}}));
}

TEST_P(OwnRowsTest, PaddingLosesItsSlotsAndARealTokenKeepsSlotZero) {
  Sandbox box(GetParam());
  const auto kept = [&](Settings settings) {
    settings.emplace_back("slots", box.Integers(kInt64, {0, 5, 9, 0}));
    return box.Integers(box.Run("drop_padding", settings).at("slots_out"));
  };
  EXPECT_THAT(kept({{"tokens", 2}}), ElementsAre(0, 5, -1, -1));
  EXPECT_THAT(kept({{"tokens", 1}, {"token_count", box.Integers(kInt32, {3})}}),
              ElementsAre(0, 5, 9, -1));
}

TEST_P(OwnRowsTest, LengthsThatAreNegativeOrDoNotFitAreCounted) {
  Sandbox box(GetParam());
  const Outputs out =
      box.Run("compressed_indices", {{"positions", box.Integers(kInt64, {7, 11})},
                                     {"token_to_request", box.Integers(kInt32, {0, 0})},
                                     {"block_table.table", box.Integers(kInt32, {1}, {1, 1})},
                                     {"view", box.AddView(PAGE_FORMAT_KV584, 4, 2)},
                                     {"ratio", 4},
                                     {"width", 2}});
  EXPECT_THAT(box.Integers(out.at("slots_out")), ElementsAre(4, 5, 4, 5));
  EXPECT_EQ(box.faults(), (Faults{{"length", 1}}));
  box.Run("mask_empty_rows", {{"lengths", box.Integers(kInt32, {1, 0, -1})},
                              {"attention_out", box.Poisoned(kBf16, {3, 2, 8})}});
  EXPECT_EQ(box.faults(), (Faults{{"length", 2}}));
}

}  // namespace
}  // namespace attnprep::tests
